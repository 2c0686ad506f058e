import json

import pytest

from rig.wire import CHAT
from rig.wire.stream import Stream

OPENING = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}


@pytest.mark.parametrize(
    ("opening", "token"),
    [
        (OPENING, {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}),
        ({"type": "message_start"}, {"type": "content_block_delta"}),
        ({"type": "response.created"}, {"type": "response.output_text.delta"}),
    ],
)
def test_the_first_token_is_timed_wherever_the_chunks_end(opening, token):
    stream = Stream(0)
    stream.add(f": ping\r\n\r\ndata: {json.dumps(opening)}\r\n\r\n".encode())
    assert stream.first_token_s is None
    for byte in f"data:{json.dumps(token)}\n\ndata: [DONE]\n".encode():
        stream.add(bytes([byte]))
    assert stream.first_token_s and stream.done and stream.events == [opening, token]


def test_an_engines_opening_is_its_first_token():
    stream = Stream(0, opens_with_token=True)
    stream.add(f"data: {json.dumps(OPENING)}\n".encode())
    assert stream.first_token_s


def test_an_event_may_take_several_lines_and_a_call_may_lack_its_index():
    deltas = [
        {
            "reasoning": "a",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "["}}],
        },
        {"reasoning_content": "b", "tool_calls": [{"function": {"arguments": "]"}}]},
    ]
    stream = Stream(0)
    for delta in deltas:
        lines = json.dumps({"choices": [{"delta": delta}]}, indent=1).splitlines()
        stream.add("".join(f"data: {line}\n" for line in lines).encode() + b"\n")
    reply = CHAT.reply(CHAT.assembled(stream.events), None)
    assert reply["reasoning"] == "ab"
    assert [call["function"] for call in reply["tool_calls"]] == [{"name": "f", "arguments": "[]"}]

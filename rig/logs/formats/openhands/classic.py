"""The actions and observations of OpenHands 0.x, as its CodeAct agent sends them to a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from rig.core.messages import Aside
from rig.logs.builder import Builder, Continued, time_of
from rig.logs.formats.openhands.outputs import MAX_CHARS, shell_output, shortened
from rig.wire.chat import clean_message, openai_usage
from rig.wire.parts import Json, assistant_message

NOT_IN_HISTORY = ("null", "change_agent_state", "agent_state_changed")
NOT_SENT = ("recall", "loop_detection", "loop_recovery")
INLINE_IMAGE = re.compile(r"^.*!\[image\]\(data:image/png;base64,.*$", re.MULTILINE)
SHOWN_IMAGE = "![image](data:image/png;base64, ...) already displayed to user"
RECALLED = ("repo_instructions", "additional_agent_instructions", "conversation_instructions")


def is_event(value: Json) -> bool:
    return "source" in value and isinstance(value.get("action", value.get("observation")), str)


def play(events: list[Json], about: Json, whole: Continued) -> None:
    config = (about.get("metadata") or {}).get("llm_config") or {}
    own = list(_agents_own(sorted(events, key=lambda event: int(event["id"])), whole.gaps))
    for view in _views(own, whole.gaps):
        _View(whole, config.get("max_message_chars") or MAX_CHARS).play(view)
    # What is left are the calls of delegates, and those that asked for a summary.
    for event in (e for e in events if "action" in e and _call_of(e) and whole.is_new(e["id"])):
        about = event["tool_call_metadata"]
        response = about["model_response"]
        first = response["choices"][0]["message"]["tool_calls"][0]["id"]
        if first == about["tool_call_id"] and (usage := openai_usage(response.get("usage"))):
            whole.asides.append(
                Aside(usage, response.get("model"), time_of(event.get("timestamp")))
            )


def _kind(event: Json) -> str:
    return str(event.get("action") or event["observation"])


def _agents_own(events: list[Json], gaps: Counter[str]) -> Iterator[Json]:
    """A delegate writes to the same stream, and builds its prompts in a way of its own."""
    depth = 0
    for event in events:
        depth = max(0, depth - (event.get("observation") == "delegate"))
        hidden = (event.get("args") or event.get("extras") or {}).get("hidden")
        if depth:
            gaps["events of delegates, left out"] += 1
        elif _kind(event) not in NOT_IN_HISTORY and not hidden:
            yield event
        depth += event.get("action") == "delegate"


def _views(events: list[Json], gaps: Counter[str]) -> Iterator[list[Json]]:
    """The history before each condensation, and at the end."""
    kept: list[Json] = []
    summary: Json = {}
    task = next(filter(_is_users_message, events), None)

    def view() -> list[Json]:
        shown = list(kept)
        if summary:
            note = {"observation": "condense", "content": summary["summary"]}
            shown.insert(summary["summary_offset"], note)
        if task and not any(event is task for event in shown):  # it is never forgotten
            shown.insert(sum(_kind(event) == "system" for event in shown[:1]), task)
        return shown

    for event in events:
        if _kind(event) == "condensation":
            yield view()
            args = event["args"]
            if (forgotten := args.get("forgotten_event_ids")) is None:
                first, last = args["forgotten_events_start_id"], args["forgotten_events_end_id"]
                forgotten = range(first, last + 1)
            kept = [each for each in kept if each["id"] not in forgotten]
            if args.get("summary") is not None and args.get("summary_offset") is not None:
                summary = args
                gaps["calls that wrote a summary, left out"] += 1
        elif _kind(event) == "condensation_request":
            gaps["calls that asked for a summary, left out"] += bool(_call_of(event))
        else:
            kept.append(event)
    yield view()


def _is_users_message(event: Json) -> bool:
    return event.get("action") == "message" and event["source"] == "user"


def _call_of(event: Json) -> tuple[str, str] | None:
    """The ids of the response and of the tool call that an event belongs to."""
    about = event.get("tool_call_metadata")
    return (about["model_response"].get("id"), about["tool_call_id"]) if about else None


class _View:
    def __init__(self, whole: Continued, max_chars: int) -> None:
        self._whole, self._max_chars = whole, max_chars
        self._log: Builder = whole.begin()
        self._results: dict[object, list[Json]] = defaultdict(list)
        self._recalled: set[str] = set()

    def play(self, events: list[Json]) -> None:
        log = self._log
        for event in events:
            if "observation" in event and (call := _call_of(event)):
                self._results[call].append(event)
        for event in events:
            log.now_s = time_of(event.get("timestamp"))
            if "action" in event and _call_of(event):
                self._tool_calls(event, is_last=event is events[-1])
            elif "action" in event:
                self._action(event)
            elif not _call_of(event):
                self._observation(event)
        left = sum(map(len, self._results.values()))
        log.gaps["tool results without their call, which the agent does not send, left out"] += left

    def _tool_calls(self, event: Json, is_last: bool) -> None:
        """Each action of a reply holds the whole response, so the first stands for them all."""
        log, about = self._log, event["tool_call_metadata"]
        response = about["model_response"]
        reply = clean_message(response["choices"][0]["message"] | {"role": "assistant"}, log.gaps)
        ids = [call["id"] for call in reply["tool_calls"]]
        if about["tool_call_id"] in ids[1:]:
            return
        thought = bool(reply.pop("reasoning", None))
        log.gaps["pieces of reasoning, which are not sent again, left out"] += thought
        usage = openai_usage(response.get("usage"))
        log.answered_by(response.get("model"))
        waiting = [self._results[response.get("id"), each] for each in ids]
        if event["action"] == "finish" and not is_last:  # only its text stays in the history
            self._whole.reply(event["id"], assistant_message(reply["content"]), usage)
        elif all(waiting) or is_last:
            self._whole.reply(event["id"], reply, usage)
            results = [each.pop(0) for each in waiting if each]
            times = filter(None, (time_of(result.get("timestamp")) for result in results))
            log.now_s = max(times, default=None)
            for result in results:
                log.result(result["tool_call_metadata"]["tool_call_id"], *self._output(result))
        elif self._whole.is_new(event["id"]):  # a reply is sent again only with all its results
            log.dropped_reply(reply, usage)

    def _action(self, event: Json) -> None:
        log, kind, args = self._log, event["action"], event.get("args") or {}
        log.gaps["parts of type 'image', left out"] += len(args.get("image_urls") or ())
        if kind == "system":
            log.trace.tools = args.get("tools") or None
            log.say("system", args["content"])
        elif kind in ("message", "finish"):
            text = args["content"] if kind == "message" else args.get("thought") or ""
            if event["source"] == "user":
                log.say("user", text)
            else:
                self._whole.reply(event["id"], assistant_message(text), None)
        elif kind == "run" and event["source"] == "user":
            log.say("user", f"User executed the command:\n{args['command']}")
        elif event["source"] == "agent" and kind not in NOT_SENT:
            raise ValueError(
                f"event {event['id']} has no tool_call_metadata, so the model's reply is unknown. "
                "Only agents that call tools can be read"
            )
        elif kind not in NOT_SENT:
            log.gaps[f"actions of type '{kind}', left out"] += 1

    def _observation(self, event: Json) -> None:
        """One that answers no tool call is sent as the user's."""
        log, kind = self._log, event["observation"]
        if kind == "recall":
            self._recall(event["extras"])
        elif kind not in NOT_SENT:
            unusable_reply = kind == "error" and event["source"] == "agent" and "cause" not in event
            if unusable_reply and self._whole.is_new(event["id"]):
                log.dropped_reply(None, None)
            lead = "\nObserved result of command executed by user:\n" if kind == "run" else ""
            log.say("user", lead + self._output(event)[0])

    def _recall(self, extras: Json) -> None:
        notes = {note["name"]: note["content"] for note in extras.get("microagent_knowledge") or ()}
        texts = [extras.get(key) for key in RECALLED]
        texts += [text for name, text in notes.items() if name not in self._recalled]
        self._recalled |= notes.keys()
        if text := "\n".join(filter(None, texts)):
            self._log.say("user", text)
        if text or extras.get("recall_type") == "workspace_context":
            self._log.gaps["notes on the workspace, without the agent's template for them"] += 1

    def _output(self, event: Json) -> tuple[str, int | None]:
        kind, text, extras = event["observation"], event["content"], event.get("extras") or {}
        images = len(extras.get("image_urls") or ()) + bool(extras.get("screenshot"))
        self._log.gaps["parts of type 'image', left out"] += images
        status: int | None = int(kind in ("error", "user_rejected") or text.startswith("ERROR:"))
        if kind == "run":
            text, status = shell_output(text, extras.get("metadata") or extras)
        elif kind == "run_ipython":
            text = INLINE_IMAGE.sub(SHOWN_IMAGE, text)
        elif kind == "delegate":
            text = (extras.get("outputs") or {}).get("content", text)
        if kind not in ("read", "browse"):
            text = shortened(text, self._max_chars)
        if kind == "error":
            text += "\n[Error occurred in processing last action]"
        elif kind == "user_rejected":
            text = f"OBSERVATION:\n{text}\n[Last action has been rejected by the user]"
        return text, status

"""Whether a chat template leaves out, or rewrites, what a history holds."""

import json
from collections.abc import Callable
from itertools import pairwise

from rig.core.checklist import Caution
from rig.core.errors import BadInput
from rig.core.messages import Message, Tools
from rig.tokens.tokenizer import Tokenizer

Render = Callable[[list[Message], Tools], str]
DROPS_CALLS = "the model's chat template drops tool calls or their results from the prompt."
DROPS_REASONING = (
    "The chat template drops earlier reasoning whenever a user speaks, so every arm, eager too, "
    "then prefills all behind that reasoning again. rig explain shows how much. Its arguments "
    "(chat_template_kwargs) may have a way to keep it, such as preserve_thinking."
)
OTHER_TEMPLATE = (
    "Use --set agent.actions=text, or another template, such as --chat-template chatml.jinja."
)
REWRITES = (
    "The chat template rewrites earlier turns as the history grows, so every arm prefills some "
    "text again. Its arguments (chat_template_kwargs) may have a way to keep them, such as "
    "preserve_thinking."
)


def _growing_prompts(render: Render, tools: Tools, calls: bool, reasoning: bool) -> list[str]:
    history: list[Message] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go on."},
    ]
    prompts = [render(history, tools)]
    for turn in (1, 2):
        reply: Message = {"role": "assistant", "content": f"said_{turn}"}
        result: Message = {"role": "user", "content": f"seen_{turn}"}
        if reasoning:
            reply["reasoning"] = f"thought_{turn}"
        if calls:
            function = {"name": "bash", "arguments": json.dumps({"command": f"said_{turn}"})}
            call = {"id": f"call0000{turn}", "type": "function", "function": function}
            reply |= {"content": "", "tool_calls": [call]}
            result |= {"role": "tool", "tool_call_id": call["id"]}
        history += [reply, result]
        prompts.append(render(history, tools))
    return prompts


def _only_grow(prompts: list[str]) -> bool:
    return all(later.startswith(earlier) for earlier, later in pairwise(prompts))


def check_template(render: Render, tools: Tools, fix: str = OTHER_TEMPLATE) -> str:
    """A history that only grows should give a prompt that only grows, with nothing left out."""
    prompts = _growing_prompts(render, tools, calls=bool(tools), reasoning=True)
    if "said_1" not in prompts[-1] or "seen_1" not in prompts[-1]:
        raise BadInput(f"{DROPS_CALLS} {fix}")
    if not _only_grow(prompts):
        return Caution(REWRITES)
    return "a history that only grows gives a prompt that only grows"


def check_template_on_recordings(tokenizer: Tokenizer, recorded: list[list[Message]]) -> str | None:
    if not recorded:
        return None
    template, messages = tokenizer.template, [m for prompt in recorded for m in prompt]
    calls, reasoning = (any(key in m for m in messages) for key in ("tool_calls", "reasoning"))
    prompts = _growing_prompts(template.render, None, calls, reasoning)
    found = [] if _only_grow(prompts) else [REWRITES]
    if "said_1" not in prompts[-1] or "seen_1" not in prompts[-1]:
        found.append(f"Every count is too low: {DROPS_CALLS} Try --chat-template chatml.jinja.")
    if reasoning and "thought_1" not in prompts[-1]:
        found.append("The chat template strips earlier reasoning, so the prompts do not count it.")
    elif any(map(_user_follows_reasoning, recorded)) and _drops_reasoning(template.render, calls):
        found.append(DROPS_REASONING)
    found += [
        f"The chat template refuses {adaptation.what}"
        for adaptation in template.adaptations
        if any(adaptation.changes(prompt) for prompt in recorded)
    ]
    return Caution(" ".join(found)) if found else None


def _user_follows_reasoning(messages: list[Message]) -> bool:
    first = next((i for i, message in enumerate(messages) if "reasoning" in message), len(messages))
    return any(message["role"] == "user" for message in messages[first:])


def _drops_reasoning(render: Render, calls: bool) -> bool:
    last = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Once more."}]
    prompts = _growing_prompts(
        lambda history, tools: render(history + last, tools), None, calls, True
    )
    return "thought_1" not in prompts[-1]

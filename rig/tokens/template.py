"""Renders a chat template as transformers does for vLLM."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn, cast

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rig.core.errors import BadInput
from rig.core.messages import Message, Tools
from rig.tokens.adaptations import ADAPTATIONS, Adaptation, Verbatim

SEAM = "\0between messages\0"
# Whatever could carry something from one message's text to another's, or from render to render.
STATEFUL = {"namespace", "cycler", "joiner", "lipsum", "random", "self", "strftime_now"}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(
        self, source: str, variables: dict[str, Any], keeps_thinking: bool = False
    ) -> None:
        self._keeps_thinking = keeps_thinking
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        jinja.filters["tojson"] = lambda x, ensure_ascii=False, indent=None, **options: json.dumps(
            x, ensure_ascii=ensure_ascii, indent=indent, **options
        )
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        self.source = source
        self._variables = {"documents": None, **variables}
        try:
            self._whole = jinja.from_string(source)
        except TemplateSyntaxError as error:
            raise BadInput(f"the chat template, line {error.lineno}: {error.message}") from None
        tree = jinja.parse(source)
        loop = _separable_loop(tree)
        if loop is not None:
            tree.body.insert(loop + 1, nodes.Output([nodes.TemplateData(SEAM)]))
            cast(nodes.For, tree.body[loop]).body.insert(
                0, nodes.Output([nodes.TemplateData(SEAM)])
            )
        tree.set_lineno(1).set_environment(jinja)
        self._seamed = jinja.from_string(tree)
        for template in (self._whole, self._seamed):
            template.globals = dict(template.globals)  # copying a ChainMap slows every render
        self.adaptations: list[Adaptation] = []
        for adaptation in ADAPTATIONS:
            if not self._accepts(adaptation.example):
                self.adaptations.append(adaptation)
                if not self._accepts(adaptation.example):
                    self.adaptations.pop()
        self.separable = loop is not None and not self.adaptations
        """Whether each message's text depends on nothing but that message and the first."""

    def _accepts(self, messages: list[Message]) -> bool:
        try:
            self.render(messages, None)
        except BadInput:
            return False
        return True

    def render(self, messages: list[Message], tools: Tools, open_reply: bool = True) -> str:
        return self._run(self._whole, messages, tools, open_reply)

    def pieces(self, messages: list[Message], tools: Tools) -> list[str] | None:
        """A separable template's prompt, as each message's text and then what follows the last."""
        lead, first, *rest = self._run(self._seamed, messages, tools, True).split(SEAM)
        return [lead + first, *rest] if len(rest) == len(messages) else None

    def _run(self, template: Any, messages: list[Message], tools: Tools, open_reply: bool) -> str:
        if self._keeps_thinking:
            messages = list(map(_thinking_as_text, messages))
        for adaptation in self.adaptations:
            messages = adaptation.apply(messages)
        try:
            text: str = template.render(
                self._variables,
                messages=[for_template(message) for message in messages],
                tools=tools,
                add_generation_prompt=open_reply,
            )
        except (TemplateError, TypeError) as error:
            raise BadInput(f"the chat template cannot render the prompt: {error}") from None
        return text


def _thinking_as_text(message: Message) -> Message:
    if not message.get("reasoning"):
        return message
    return message | {"reasoning": None, "content": f"{message['reasoning']}\n{message['content']}"}


def for_template(message: Message) -> Message:
    """A message as vLLM and transformers hand it to a template."""
    message = {key: value for key, value in message.items() if value is not None and value != []}
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _arguments(call)}}
            for call in calls
        ]
    return message


def _arguments(call: dict[str, Any]) -> dict[str, Any] | str:
    if isinstance(call["function"]["arguments"], Verbatim):
        return str(call["function"]["arguments"])
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _separable_loop(tree: nodes.Template) -> int | None:
    """The position of the template's one loop over the messages, if it is provably separable.

    The proof is by what the template mentions, never by trying it on examples: `messages` only in
    that loop's head and as `messages[0]`, that loop's state only as `loop.first`, and no variable
    that can change from one pass to the next.
    """
    loops = [
        i
        for i, node in enumerate(tree.body)
        if isinstance(node, nodes.For) and node.iter == nodes.Name("messages", "load")
    ]
    if len(loops) != 1:
        return None
    loop = tree.body[loops[0]]
    assert isinstance(loop, nodes.For)
    names: list[Any] = list(tree.find_all((nodes.Name, nodes.Filter)))
    first = nodes.Getitem(nodes.Name("messages", "load"), nodes.Const(0), "load")
    allowed = 1 + sum(item == first for item in tree.find_all(nodes.Getitem))
    inside = set(map(id, loop.find_all(nodes.Assign)))
    if (
        loop.test
        or loop.else_
        or loop.recursive
        or sum(node.name == "messages" for node in names) != allowed
        or any(node.name in STATEFUL for node in names)
        or any(tree.find(kind) for kind in (nodes.NSRef, nodes.Break, nodes.Block))
        # A filter's result can be an iterator, which the passes would use up between them.
        or any(a.find(nodes.Filter) for a in tree.find_all(nodes.Assign) if id(a) not in inside)
        or any(any(_uses_of_loop(node)) for node in loop.body)
    ):
        return None
    return loops[0]


def _uses_of_loop(node: nodes.Node) -> Iterator[nodes.Node]:
    """Mentions of the enclosing loop's `loop`, other than `loop.first`."""
    if node == nodes.Name("loop", "load"):
        yield node
    elif node != nodes.Getattr(nodes.Name("loop", "load"), "first", "load"):
        own_loop = ("body",) if isinstance(node, nodes.For) else ()
        for child in node.iter_child_nodes(exclude=own_loop):
            yield from _uses_of_loop(child)

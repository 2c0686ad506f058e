"""Words the lists that `rig policies` and `rig cards` print."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from rig.core.terminal import wrapped
from rig.report.glossary import ABOUT_COMPACT
from rig.report.terminal.layout import aligned, legend

TERMS = {
    "observation": "A tool's result.",
    "turn": "One reply of the model, with its observations.",
    "mask": "To replace an observation with a one-line marker.",
    "pays": "An edit pays if it saves more on later calls than it costs in lost cache hits.",
}
POLICY_SYNTAX = (
    "With --policy, mask-5 is short for mask:keep=5. mask:keep=3/5/10 tries three values, and "
    "trim+mask-5 applies one policy after the other. docs/policies.md has more."
)
FIRST_TO_TRY = ("eager", "lean", "trim", "mask")
CARD_COLUMNS = {
    "memory_gib": "Memory, GiB",
    "memory_gb_s": "Bandwidth, GB/s",
    "tflops": "16-bit TFLOPS",
    "prefill_w": "Watts in prefill",
    "decode_w": "Watts in decoding",
}
ABOUT_CARDS = (
    "Give one of these names to --card, and rig predict, rig capacity or rig run --dry-run will "
    "estimate seconds and joules for it. Prefill is reading a prompt, and decoding is writing a "
    "reply. A small model draws fewer watts than these."
)


def policies_text(policies: Iterable[dict[str, Any]]) -> str:
    """Return the terms, the policies to begin with, and then the others."""
    by_name = {policy["name"]: policy for policy in policies}
    first = [by_name.pop(name) for name in FIRST_TO_TRY]
    lines = ["Begin with these. Each is shown as --policy takes it, with its default settings.", ""]
    lines += [*_described(first), "", *legend(TERMS), "", *wrapped(POLICY_SYNTAX), ""]
    lines += [*wrapped(f"The others follow. {ABOUT_COMPACT}"), "", *_described(by_name.values())]
    return "\n".join(lines)


def _described(policies: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield each policy as --policy would take it with its defaults, above its summary."""
    for policy in policies:
        defaults = [f"{key}={_as_typed(value)}" for key, value in policy["settings"].items()]
        text = f"{policy['name']}:{','.join(defaults)}" if defaults else policy["name"]
        yield shlex.quote(text)
        yield from wrapped(f"    {policy['summary']} {policy['more']}")


def _as_typed(value: object) -> str:
    """Return a setting's value as --policy takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def cards_text(sheets: Iterable[dict[str, Any]]) -> str:
    """Return a line for each GPU: its memory, bandwidth, compute and power."""
    sheets = list(sheets)
    measured = [sheet["card"] for sheet in sheets if sheet["watts_are_measured"]]
    rows = [["Card", *CARD_COLUMNS.values()]]
    for sheet in sheets:
        rows.append([sheet["card"], *(f"{sheet[key]:,.0f}" for key in CARD_COLUMNS)])
    watts = f"The watts are estimates, except for {', '.join(measured)}."
    return "\n".join([*aligned(rows), "", *wrapped(f"{ABOUT_CARDS} {watts}")])

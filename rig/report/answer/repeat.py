"""Says in plain words how the repeat of a bundle, which is a shared run, differs from it."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted, listed
from rig.results.figures import FIGURES


def repeated_text(found: dict[str, Any]) -> Iterator[str]:
    """Yield whether the counts and inputs are the bundle's, and each figure that differs.

    `rig repeat` prints this. `same_inputs` is told only when the inputs are known to differ.
    """
    if found["same_counts"] is None:
        yield (
            "It ran, but the counts cannot be compared, since cleaning the bundle changed the text "
            "behind them. Give the original logs with --inputs, or the tasks with --tasks."
        )
    elif found["same_counts"] and found["cleaned_recordings"]:
        compared = found["tasks"] - found["cleaned_recordings"]
        yield (
            f"Every count is the same as in the bundle, in the {compared:,} of {found['tasks']:,} "
            "conversations that could be compared."
        )
    elif found["same_counts"]:
        yield "Every count is the same as in the bundle."
    elif found["expected_same"]:
        yield "The counts differ from the bundle's, although they should not."
    else:
        yield "The counts differ, as they may with a live model or with several agents at once."
    if cleaned := found["cleaned_recordings"]:
        yield (
            f"{counted(cleaned, 'conversations')} could not be compared, since removing API keys "
            "and home paths for the bundle changed the token counts."
        )
    if found["same_inputs"] is False:
        yield "The tasks or recordings are not those that the bundle has the hashes of."
    differing = [each for each in found["figures"] if each["bundle"] != each["now"]]
    if differing:
        yield "These differ. All but the attempts are means for one attempt:"
    elif found["figures"]:
        yield _what_was_compared(found["figures"])
    for each in differing:
        shown = FIGURES[each["figure"]]
        now = "missing now" if each["now"] is None else f"now {shown.number(each['now'])}"
        arm = f"{each['arm']} at {each['load']}" if each["load"] else each["arm"]
        yield f"  {arm}, {shown.name}: {shown.number(each['bundle'])}, {now}"


def _what_was_compared(figures: list[dict[str, Any]]) -> str:
    """Return a sentence that names the figures and the arms, for a repeat in which none differs."""
    names = dict.fromkeys(FIGURES[each["figure"]].name for each in figures)
    arms = dict.fromkeys(each["arm"] for each in figures)
    return f"The repeat compared the {listed(list(names))} of {listed(list(arms))}."

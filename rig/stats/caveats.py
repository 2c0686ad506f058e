"""What a reader must know before quoting a run's figures."""

from collections.abc import Iterator

import pandas as pd

from rig.record.reader import Record
from rig.record.schema import ArmEntry

SOURCES = {
    "scripted": (
        "The replies are scripted. The commands, prefill, cache and grading are real, "
        "but these figures say nothing about a model's or a policy's quality."
    ),
}


def caveats(record: Record, arms: dict[str, pd.DataFrame]) -> dict[str, list[str]]:
    """`notes` say how the figures came about; `warnings`, why they may not mean what they seem."""
    notes = [SOURCES[record.manifest.source]] if record.manifest.source in SOURCES else []
    used = {block.start for block in record.blocks}
    notes += [note for start in record.starts if start.start in used for note in start.notes]
    warnings = [text for arm in record.manifest.arms for text in _about_arm(arm, arms[arm.name])]
    if len({frozenset(zip(f["task"], f["repeat"], strict=True)) for f in arms.values()}) > 1:
        warnings.append(
            "The arms have not all finished the same tasks, so their means are not comparable. "
            "The verdicts use complete pairs only."
        )
    return {"notes": list(dict.fromkeys(notes)), "warnings": warnings}


def _about_arm(arm: ArmEntry, attempts: pd.DataFrame) -> Iterator[str]:
    if attempts.empty:
        return
    if arm.edits and not attempts["changed_prompts"].any():
        yield (
            f"{arm.name} never changed a prompt, so its figures are those of the whole history. "
            "Check its settings, or let the attempts run longer."
        )
    if overflows := (attempts["status"] == "ContextOverflow").sum():
        yield (
            f"{overflows} of {len(attempts)} attempts of {arm.name} ended at the context limit. "
            "They are charged as failures, and ending early makes the arm look cheaper."
        )
    if ungraded := (attempts["patch"].notna() & attempts["resolved"].isna()).sum():
        yield f"{ungraded} attempts of {arm.name} are not graded yet."
    if 0 < (unknown := attempts["net_energy_j"].isna().sum()) < len(attempts):
        yield f"The energy of {unknown} attempts of {arm.name} is unknown, and so is its mean."

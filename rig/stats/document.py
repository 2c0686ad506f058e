"""The shape of the summary, which `--json` prints. docs/reference.md describes its keys."""

from typing import Any, Literal, TypedDict

from rig.record.schema import Source

Figures = dict[str, Any]
"""A row of a table: an arm's or a contrast's figures by name. One that is unknown is None."""


class Point(TypedDict):
    """The table at one load."""

    rho: float
    concurrency: int
    blocks: int | None
    arms: list[Figures]
    contrasts: list[Figures]


class Sweep(TypedDict):
    over: Literal["rho", "concurrency", "blocks"]
    points: list[Point]
    findings: list[Figures]


class Invalid(TypedDict):
    attempt_id: str
    arm: str
    task: str
    reason: str | None


class Caveats(TypedDict):
    notes: list[str]
    """How the figures came about."""
    warnings: list[str]
    """Why they may not mean what they seem."""


class Recommendation(TypedDict):
    arm: str | None
    """The baseline if nothing clearly beats it, and None if there is nothing to compare."""
    by: str
    sentence: str


class Summary(Point, Caveats):
    recommendation: Recommendation
    study: str
    model: str
    models: list[Figures]
    """In a proxy's recording: the totals of each."""
    engine: str | None
    source: Source
    fingerprint: str
    prices: dict[str, Any] | None
    profile: dict[str, Any] | None
    ranked_by: str
    recordings: dict[str, Any] | None
    baseline: str
    sweep: Sweep | None
    intervals: str
    noise_floor: list[Figures]
    caching: list[Figures]
    planned_attempts: int
    valid_attempts: int
    study_hours: float | None
    index_s: float | None
    invalid: list[Invalid]

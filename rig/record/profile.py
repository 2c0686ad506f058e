"""A call's seconds and joules, as `rig calibrate` measured them or `--card` estimated them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from rig.core.arrays import Floats
from rig.core.errors import BadInput
from rig.core.files import read_text, validate
from rig.record.roofline import Roofline
from rig.record.schema import Call

FILE = "profile.json"
TERMS = ("call", "uncached", "uncached_x_context", "output", "output_x_context", "context")
SIZES = ("prompt_tokens", "uncached_tokens", "output_tokens")
# A step's time is not proportional to its tokens: the first few cost most on a processor, and a
# GPU computes about a hundred for the price of one. So it may bend at these sizes.
BENDS = (1, 2, 4, 16, 64)
STEP_TERMS: tuple[str, ...] = (
    *(f"tokens_up_to_{n}" for n in BENDS),
    "tokens",
    "tokens_past_128",
    "requests",
)
STEP_TERMS += ("decode_context", "prefill_x_context", "admitted", "admitted_context", "call")
# The study's mean call. It says how much a token of context costs each time that it is read.
USUAL_PROMPT, USUAL_UNCACHED, USUAL_OUTPUT = 8800, 390, 130


def sizes(calls: Sequence[Call]) -> Floats:
    """A row of `SIZES` for each call that the engine did not refuse."""
    counts = [(c.prompt_tokens, c.cached_tokens, c.output_tokens) for c in calls if not c.error]
    table = np.array(counts, float).reshape(-1, 3)
    table[:, 1] = table[:, 0] - table[:, 1]
    return table


def terms(table: Floats) -> Floats:
    """A row of `TERMS` for each call. A token's attention grows with the context before it."""
    prompt, uncached, output = table.T
    decoded = output - 1  # the first token comes with the prefill
    prefill_context, decode_context = prompt - uncached / 2, prompt + decoded / 2
    columns = [uncached, uncached * prefill_context, decoded, decoded * decode_context, prompt]
    return np.column_stack([np.ones(len(table)), *columns])


class Fit(BaseModel):
    per: Annotated[dict[str, FiniteFloat], Field(min_length=len(TERMS), max_length=len(TERMS))]
    """The cost of one of each of `TERMS`."""
    call_error: FiniteFloat | None
    """The median relative error on held-out calls. Energy is not metered call by call."""
    attempt_error: FiniteFloat
    """The root mean square of the relative errors on held-out attempts."""
    margin: FiniteFloat
    """The relative half-width of a prediction's 95% interval."""

    def of(self, table: Floats) -> Floats:
        return np.asarray(terms(table) @ [self.per.get(term, np.nan) for term in TERMS])


class Steps(BaseModel):
    """The cost of the engine's steps, in which several requests are computed together."""

    seconds: dict[str, FiniteFloat]
    net_joules: dict[str, FiniteFloat] | None
    """Each holds the cost of one of each of `STEP_TERMS`."""
    error: FiniteFloat
    """The root mean square of the relative errors in seconds, on held-out bursts."""
    largest_batch: int


class Profile(BaseModel):
    format: Literal[1] = 1
    model: str
    conditions: dict[str, Any]
    notes: list[str] = []
    calls: int = 0
    largest: dict[str, float] = {}
    """Of each of `SIZES`, among the measured calls."""
    seconds: Fit | None = None
    net_joules: Fit | None = None
    idle_w: FiniteFloat | None = None
    steps: Steps | None = None
    layout: dict[str, Any] | None = None
    """That of the measured engine's cache."""
    roofline: Roofline | None = Field(default=None, exclude_if=lambda roofline: roofline is None)
    """An estimate, which stands in the place of all the fits."""

    @model_validator(mode="after")
    def _has_times(self) -> Self:
        if not self.seconds and not self.roofline:
            raise ValueError("'seconds' is missing.")
        return self

    @property
    def of_steps(self) -> Steps | Roofline | None:
        """What gives the times of several requests at once."""
        return self.roofline or self.steps

    def costs(self, table: Floats) -> tuple[Floats, Floats | None]:
        """The seconds and the joules above idle of each row of `SIZES`."""
        if self.roofline:
            return self.roofline.calls(table)
        assert self.seconds
        return self.seconds.of(table), self.net_joules.of(table) if self.net_joules else None

    @property
    def ratio(self) -> float:
        """The time to read one more cached token in a usual call, over the time to prefill it."""
        usual = np.array([USUAL_PROMPT, USUAL_UNCACHED, USUAL_OUTPUT], float)
        base, read, written = self.costs(usual + np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0]]))[0]
        return min(1, round(float((read - base) / (written - base)), 4)) if written > base else 1

    def estimate(self, calls: Sequence[Call]) -> dict[str, float]:
        """Each figure for these calls, and how much more it would be if every hit missed."""
        table, found = sizes(calls), dict[str, float]()
        both = zip(self.costs(table), self.costs(table[:, [0, 0, 2]]), strict=True)
        for figure, (each, missing) in zip(("model_s", "net_energy_j"), both, strict=True):
            if each is not None and missing is not None:
                found[figure] = float(each.sum())
                found[f"cache_saving_{figure}"] = float(missing.sum()) - found[figure]
        if "net_energy_j" in found and self.idle_w is not None:
            found["energy_j"] = found["net_energy_j"] + self.idle_w * found["model_s"]
        beyond = table > [self.largest.get(size, np.inf) for size in SIZES]
        return found | {"calls_beyond_profile": int(beyond.any(axis=1).sum())}

    def first_token_seconds(self, calls: Sequence[Call]) -> list[float]:
        table = sizes(calls)
        table[:, 2] = 1
        return list(self.costs(table)[0])

    def margin(self, figure: str, crowded: bool = False) -> float:
        """The relative half-width of a figure's interval."""
        if self.roofline:
            return (
                self.roofline.joules_margin if "energy" in figure else self.roofline.seconds_margin
            )
        if crowded and self.steps:
            return 2 * self.steps.error
        seconds = self.seconds.margin if self.seconds else 0
        energy = self.net_joules.margin if self.net_joules and "energy" in figure else 0
        return energy if "net_energy" in figure else max(energy, seconds)


def load_profile(path: str | Path) -> Profile:
    file = Path(path, FILE) if Path(path).is_dir() else Path(path)
    try:
        return validate(Profile, json.loads(read_text(file)), str(file))
    except json.JSONDecodeError as error:
        raise BadInput(f"{file} is not a profile from rig calibrate: {error}.") from None

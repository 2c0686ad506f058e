"""Fits a profile to the record of a calibration run.

A profile predicts seconds and joules from counts of tokens. It is linear in some terms, such as the
uncached and the decoded tokens, and is fitted by non-negative least squares. `TERMS` are those of a
call that runs alone. `STEP_TERMS` are those of a burst, in which several requests run together.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from rig.core.arrays import Floats
from rig.core.errors import BadInput
from rig.record.profile import SIZES, STEP_TERMS, TERMS, Fit, Profile, Steps, sizes, terms
from rig.record.reader import Record
from rig.record.schema import Attempt, Burst, Call
from rig.results.intervals import student_t
from rig.results.rows import slowed_attempts

MIN_TASKS = 4
"""The fewest tasks with which one can be held out to find the error."""
ATTEMPTS_PER_STEADY_TASK = 4
"""Slowed attempts are dropped only if a task remains for every so many attempts of the run."""
PRIOR_WEIGHT = 0.1
"""How much a prior counts for each term, as a share of that term in the mean observation."""
MAX_SOLVER_ITERATIONS = 1000


def fit_profile(record: Record, about_setup: Sequence[str] = ()) -> Profile:
    """Return the profile that fits the record. `about_setup` becomes the first of its notes.

    Seconds are fitted call by call. Joules go by attempt, since a call is too short for NVML.

    It raises BadInput if too few tasks have answered calls to hold one out.
    """
    attempts, notes = _usable_attempts(record)
    assert record.manifest.setup
    # Each of these lists has an item for each attempt.
    tasks = [attempt.task for attempt in attempts]
    calls = [_answered_calls(record, attempt) for attempt in attempts]
    size_tables = [sizes(attempt_calls) for attempt_calls in calls]
    call_terms = [terms(table) for table in size_tables]
    call_seconds = [_durations_s(attempt_calls) for attempt_calls in calls]

    time_fit = _fit(call_terms, call_seconds, tasks)
    energy_fit = _fit_energy(attempts, call_terms, call_seconds, time_fit)
    largest_sizes = np.concatenate(size_tables).max(axis=0)
    idle_readings_w = [block.idle_w for block in record.blocks if block.idle_w is not None]
    return Profile(
        model=record.manifest.study["model"],
        conditions=record.manifest.setup.conditions,
        notes=[*about_setup, *notes],
        calls=sum(map(len, calls)),
        largest=dict(zip(SIZES, largest_sizes, strict=True)),
        seconds=time_fit,
        net_joules=energy_fit,
        idle_w=float(np.mean(idle_readings_w)) if idle_readings_w else None,
        steps=_fit_steps(record.bursts),
        layout=record.manifest.setup.details.get("layout"),
    )


def _usable_attempts(record: Record) -> tuple[list[Attempt], list[str]]:
    """Return the attempts to fit to, and a note if slowed ones had to stay among them."""
    attempts = [attempt for attempt in record.attempts if attempt.valid]
    slowed = slowed_attempts(record)
    steady = [attempt for attempt in attempts if attempt.attempt_id not in slowed]
    tasks_needed = max(MIN_TASKS, len(attempts) // ATTEMPTS_PER_STEADY_TASK)
    notes = []
    if _count_tasks(steady) >= tasks_needed:
        attempts = steady
    elif slowed:
        notes.append("The machine was busy for much of the calibration. Repeat it on a quiet one.")
    attempts = [attempt for attempt in attempts if _answered_calls(record, attempt)]
    tasks = _count_tasks(attempts)
    if tasks < MIN_TASKS:
        raise BadInput(
            f"a profile needs {MIN_TASKS} trajectories, to hold one out. It has {tasks}."
        )
    return attempts, notes


def _count_tasks(attempts: list[Attempt]) -> int:
    """Count tasks and not attempts, since a task's attempts are held out together."""
    return len({attempt.task for attempt in attempts})


def _answered_calls(record: Record, attempt: Attempt) -> list[Call]:
    """Return the calls to fit to. A failed call's time is not that of computing its tokens."""
    return [call for call in record.calls[attempt.attempt_id] if not call.error]


def _durations_s(calls: list[Call]) -> Floats:
    """Return each call's seconds from start to end, which the profile's time is fitted to."""
    return np.array([(call.end_s or 0) - (call.start_s or 0) for call in calls])


def _fit_energy(
    attempts: list[Attempt], call_terms: list[Floats], call_seconds: list[Floats], time_fit: Fit
) -> Fit | None:
    """Fit the attempts' joules above idle, or return None unless all are known and positive."""
    joules = np.array([[attempt.net_energy_j] for attempt in attempts], float)
    if not (joules > 0).all():
        return None
    attempt_terms = [table.sum(axis=0, keepdims=True) for table in call_terms]
    # The prior is that the card draws the same power whatever it computes.
    mean_w = joules.sum() / np.concatenate(call_seconds).sum()
    at_constant_power = mean_w * np.array(list(time_fit.per.values()))
    tasks = [attempt.task for attempt in attempts]
    fit = _fit(attempt_terms, list(joules), tasks, prior=at_constant_power)
    # Energy is not metered call by call, so there is no error of a call to give.
    return fit.model_copy(update={"call_error": None})


def _fit_steps(bursts: list[Burst]) -> Steps | None:
    """Fit the cost of the engine's steps, or return None with too few bursts or no batch.

    With these, a profile can also predict requests that run at once.
    """
    if len(bursts) < len(STEP_TERMS):
        return None
    largest_batch = max(burst.requests for burst in bursts)
    if largest_batch == 1:
        return None
    burst_terms = np.array([[burst.terms[term] for term in STEP_TERMS] for burst in bursts])
    seconds = np.array([burst.seconds for burst in bursts], float)
    joules = np.array([burst.net_energy_j for burst in bursts], float)
    scale = _column_scale(burst_terms)

    def solve(costs: Floats, kept: NDArray[np.bool_]) -> Floats:
        """Return each term's cost from the `kept` bursts. Errors count as shares of their time."""
        design = burst_terms[kept] / seconds[kept, None] / scale
        target = (costs / seconds)[kept]
        scaled_costs, _ = nnls(design, target, maxiter=MAX_SOLVER_ITERATIONS)
        unit_costs: Floats = scaled_costs / scale
        return unit_costs

    relative_errors = []
    for held_out in np.eye(len(bursts), dtype=bool):
        predicted_s = burst_terms[held_out] @ solve(seconds, ~held_out)
        relative_errors.append(predicted_s / seconds[held_out] - 1)

    every_burst = np.ones(len(bursts), bool)
    unit_seconds = dict(zip(STEP_TERMS, solve(seconds, every_burst), strict=True))
    unit_joules = None
    metered = ~np.isnan(joules)
    if metered.sum() >= len(STEP_TERMS):
        unit_joules = dict(zip(STEP_TERMS, solve(joules, metered), strict=True))
    return Steps(
        seconds=unit_seconds,
        net_joules=unit_joules,
        error=_root_mean_square(np.array(relative_errors)),
        largest_batch=largest_batch,
    )


def _fit(
    term_tables: list[Floats], costs: list[Floats], tasks: list[str], prior: Floats | None = None
) -> Fit:
    """Fit the cost of each term, and find the errors by holding out each task in turn.

    The lists have an item for each attempt: its observations' terms, their costs, and its task.
    """

    def solve_without(held_out_task: str | None) -> Floats:
        """Fit to all other tasks, so that the error is found on calls that the fit never saw."""
        kept = [index for index, task in enumerate(tasks) if task != held_out_task]
        kept_terms = np.concatenate([term_tables[index] for index in kept])
        kept_costs = np.concatenate([costs[index] for index in kept])
        return _unit_costs(kept_terms, kept_costs, prior)

    fit_without = {task: solve_without(task) for task in set(tasks)}
    predictions = [
        table @ fit_without[task] for table, task in zip(term_tables, tasks, strict=True)
    ]
    call_errors = np.concatenate(predictions) / np.concatenate(costs) - 1
    attempt_errors = [
        predicted.sum() / measured.sum() - 1
        for predicted, measured in zip(predictions, costs, strict=True)
    ]
    attempt_error = _root_mean_square(np.array(attempt_errors))
    return Fit(
        per=dict(zip(TERMS, solve_without(None), strict=True)),
        call_error=float(np.median(np.abs(call_errors))),
        attempt_error=attempt_error,
        margin=student_t(len(fit_without) - 1) * attempt_error,
    )


def _unit_costs(term_table: Floats, costs: Floats, prior: Floats | None) -> Floats:
    """Return the cost of one of each term, such that `term_table @ result` is close to `costs`.

    Sums over attempts can leave two terms impossible to tell apart. A slight pull towards `prior`
    settles those, and changes little else.
    """
    # Noise grows with a call's length. Unweighted, the longest calls would decide everything.
    # So both sides of each equation are divided by the root of its cost.
    target = np.sqrt(costs)
    design = term_table / target[:, None]
    if prior is not None:
        # Each term gets one more equation, which says that its cost is the prior's.
        prior_rows = np.diag(PRIOR_WEIGHT * design.mean(axis=0))
        design = np.vstack([design, prior_rows])
        target = np.concatenate([target, prior_rows @ prior])
    scale = _column_scale(term_table)
    scaled_costs, _ = nnls(design / scale, target)
    unit_costs: Floats = scaled_costs / scale
    # The weighting makes the predicted total too low, so it is brought back to the measured one.
    correction = float(costs.sum() / (term_table @ unit_costs).sum())
    return unit_costs * correction


def _column_scale(term_table: Floats) -> Floats:
    """Return what to divide each term by, so that the solver sees none above 1."""
    scale: Floats = np.maximum(term_table.max(axis=0), 1)
    return scale


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))

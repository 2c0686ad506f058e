"""`rig run --dry-run`: how many tasks a study needs to say anything of quality, and the hours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from rig.cli.calibration import estimate_night
from rig.core.errors import BadInput
from rig.measure.loop.job import Job
from rig.measure.loop.plan import count_shards
from rig.record.reader import Record
from rig.record.schema import TaskEntry
from rig.record.whole import read_merged
from rig.results.power import POWER, Outlook, plausible_disagreements
from rig.results.projection import Difference, Pace, pace_of, widest_difference
from rig.results.quality import (
    FEWEST_TO_PASS,
    GATE_MIN_SUCCESSES,
    GATE_MIN_TASKS,
    GATE_POINTS,
    disagreement,
)
from rig.settings.study import Study

LEAST_LOSS, MOST_LOSS = 0.1, 50
# The published patch study took 14.65 hours for 400 attempts, each of at most 32 calls.
PUBLISHED_ATTEMPT_S, PUBLISHED_CAP = 14.65 * 3600 / 400, 32
# The published interval of Mask-5 against Eager, 5.6 points wide on its lower side at 100 tasks,
# implies 8%. Its bootstrap is a little too narrow. For scores nothing is published.
USUAL_DISAGREEMENT = 0.1
ASSUMED = {
    "patch": "two arms disagree on 10% of the tasks, about as in the published study",
    "localization": "two arms' scores on a task differ by 32 points (root mean square), a guess",
}
POOR_CHANCE = 0.5


def plan(
    job: Job, limit: int | None = None, loss_points: float | None = None, pilot: Path | None = None
) -> dict[str, Any]:
    """The job's blocks, and the outlook of its study, whose shards all count."""
    loss = GATE_POINTS if loss_points is None else loss_points
    if not LEAST_LOSS <= loss <= MOST_LOSS:
        raise BadInput(f"--loss is in points, from {LEAST_LOSS} to {MOST_LOSS}, not {loss:g}.")
    study, tasks = job.study, job.workload.tasks[:limit]
    record = _read_pilot(pilot, study) if pilot else None
    night = estimate_night(job) if study.profile or study.card else {}
    pace, about_pace = _pace(job, record, night)
    outlook, seen = assumed_outlook(study, tasks), None
    if record and record.manifest.source == "measured":
        seen = widest_difference(record, [arm.name for arm in study.arms], study.protocol.repeats)
    if seen:
        outlook = replace(outlook, disagreement=disagreement(seen.by_task))
    needed = outlook.tasks_to_show(loss)
    hours, hours_needed = (_hours(study, pace, count) for count in (len(tasks), needed))
    chance, bounds = outlook.chance_to_show(loss, len(tasks)), None
    sentence = f"{needed:,} tasks would show a loss of {loss:g} points {POWER:.0%} of the time"
    if seen:
        ends = plausible_disagreements(seen.by_task)
        bounds = [replace(outlook, disagreement=end).tasks_to_show(loss) for end in ends]
        sentence += " (the pilot allows {:,} to {:,})".format(*bounds)
    sentence += (
        f", and take about {hours_needed:,.1f} hours. This study's {len(tasks):,} would show it "
        f"{chance:.0%} of the time, and take about {hours:,.1f} hours."
    )
    power = {
        "sentence": sentence,
        "source": "pilot" if seen else "assumed",
        "loss_points": loss,
        "power": POWER,
        "disagreement": outlook.disagreement,
        "tasks_needed": needed,
        "tasks_needed_ci": bounds,
        "hours_needed": hours_needed,
        "tasks_to_pass_gate": outlook.tasks_to_pass(),
        "study_tasks": len(tasks),
        "study_hours": hours,
        "chance_to_show_loss": chance,
        "chance_to_pass_gate": outlook.chance_to_pass(len(tasks)),
        "assumptions": [
            _about_arms(study, record, seen),
            _about_repositories(outlook, needed),
            about_pace,
        ],
    }
    warnings = [*night.pop("warnings", ()), *gate_warnings(study, outlook)]
    warnings += _about_pilot(study, record, seen, len(tasks), loss) if record else []
    notes = job.workload.notes
    return job.describe() | night | {"power": power, "notes": notes, "warnings": warnings}


def _read_pilot(folder: Path, study: Study) -> Record:
    record = read_merged([folder])
    kind = record.manifest.study.get("tasks", {}).get("kind", "patch")
    if record.manifest.source not in ("measured", "scripted"):
        raise BadInput(f"--pilot: {folder} holds {record.manifest.source} turns, and no tasks.")
    if kind != study.tasks.kind:
        raise BadInput(f"--pilot: {folder} holds {kind} tasks, and this is {study.tasks.kind}.")
    return record


def _about_arms(study: Study, pilot: Record | None, seen: Difference | None) -> str:
    if not pilot or not seen:
        return (
            f"Assumed: {ASSUMED[study.tasks.kind]}, and repeats of a task add nothing. To measure "
            "that, give a small live run as --pilot DIR."
        )
    text = (
        f"The arms disagree as {seen.arm} and {pilot.manifest.arms[0].name} do, the furthest apart "
        f"in the pilot: on {(seen.by_task != 0).sum()} of {len(seen.by_task)} tasks. With one more "
        "task of each kind, so that it is never zero, that is a root mean square of "
        f"{100 * math.sqrt(disagreement(seen.by_task)):.0f} points."
    )
    more = study.protocol.repeats > pilot.manifest.repeats
    return text + " Repeats beyond the pilot's add nothing." * more


def _about_repositories(outlook: Outlook, tasks: int) -> str:
    if (sizes := outlook.cluster_sizes(tasks)) is None:
        return "The tasks are independent of each other."
    return (
        f"The tasks are spread over {len(sizes)} repositories as this study's are, and the loss is "
        "the same in each. If it is not, more tasks are needed."
    )


def _about_pilot(
    study: Study, pilot: Record, seen: Difference | None, tasks: int, loss: float
) -> list[str]:
    manifest, found = pilot.manifest, []
    if not seen:
        why = "it is scripted" if manifest.source == "scripted" else "it has no graded pair"
        found.append(f"The pilot says nothing of quality, since {why}. The plan rests on a guess.")
    elif seen.baseline_mean * tasks < GATE_MIN_SUCCESSES or 100 * seen.baseline_mean < loss:
        found.append(
            f"The pilot's baseline reached only {100 * seen.baseline_mean:.1f} points of 100, so "
            f"this plan may not hold. No arm can lose more than that, and the quality gate needs "
            f"{GATE_MIN_SUCCESSES} tasks' worth of successes. Try a stronger model, or more calls."
        )
    ours = study.model, study.agent.max_calls
    theirs = manifest.study["model"], manifest.study.get("agent", {}).get("max_calls", ours[1])
    if theirs != ours:
        words = "{} with at most {} calls"
        found.append(f"The pilot ran {words.format(*theirs)}, and this is {words.format(*ours)}.")
    return found


def _pace(job: Job, pilot: Record | None, night: dict[str, Any]) -> tuple[Pace, str]:
    """The best that is known, and in words where it is from."""
    study, arms = job.study, [arm.name for arm in job.study.arms]
    if pilot and pilot.manifest.source == study.source and (pace := pace_of(pilot)):
        usual_s = fmean(pace.attempt_s.values())
        text = f"The hours are at the pilot's pace, of about {usual_s:,.1f} s an attempt"
        if new := [arm for arm in arms if arm not in pace.attempt_s]:
            text += f", which also stands for {', '.join(new)}"
        seconds = {arm: pace.attempt_s.get(arm, usual_s) for arm in arms}
        return Pace(seconds, pace.opening_s), f"{text}. Starts of the engine come on top."
    if night:
        usual_s = 3600 * night["predicted_hours"] / job.describe()["attempts"]
        text = f"The hours are from {night['predicted_from']}"
    else:
        usual_s = PUBLISHED_ATTEMPT_S * study.agent.max_calls / PUBLISHED_CAP
        text = (
            f"Assumed: {usual_s:,.0f} s an attempt, one at a time. That is the published study's "
            "pace on a DGX Spark, scaled by agent.max_calls. For your own machine's, give --pilot, "
            "--profile or --card."
        )
    return Pace(dict.fromkeys(arms, usual_s), 0), text


def _hours(study: Study, pace: Pace, tasks: int) -> float:
    opening_s = count_shards(study, tasks) * pace.opening_s
    once_s = sum(opening_s + tasks * seconds for seconds in pace.attempt_s.values())
    return once_s * study.protocol.repeats * len(study.protocol.loads) / 3600


def assumed_outlook(study: Study, tasks: Sequence[TaskEntry]) -> Outlook:
    repos = [task.repo for task in tasks]
    return Outlook(USUAL_DISAGREEMENT, repos, scored=study.tasks.kind == "localization")


def gate_warnings(study: Study, outlook: Outlook) -> Iterator[str]:
    tasks, never = len(outlook.repos), "This study cannot reach the quality gate"
    if study.source == "scripted":
        yield f"{never}: its replies are scripted, and only a live model's say anything of quality."
    if len(study.arms) == 1:
        yield f"{never}: it has one arm, and the gate compares two."
    if (chance := outlook.chance_to_pass(tasks)) >= POOR_CHANCE:
        return
    if tasks < GATE_MIN_TASKS:
        text = f"{never}: that needs {GATE_MIN_TASKS} tasks, and it has {tasks}."
    elif tasks < FEWEST_TO_PASS:
        text = (
            f"{never} unless an arm beats the baseline: two that agree on every task need "
            f"{FEWEST_TO_PASS} tasks to pass, and it has {tasks}."
        )
    else:
        text = (
            f"With {tasks:,} tasks, an arm that is as good as the baseline would pass the quality "
            f"gate only about {chance:.0%} of the time."
        )
    text += " Repeats do not count as more tasks." * (study.protocol.repeats > 1)
    yield (
        f"{text} About {outlook.tasks_to_pass():,} tasks would pass it {POWER:.0%} of the time, by "
        "the assumptions that --dry-run lists. Tokens, time and energy are compared in any case."
    )

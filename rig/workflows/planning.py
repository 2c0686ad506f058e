"""`rig run --dry-run`: finds how many tasks a study needs to judge quality, and its hours.

Quality is in points, of which 100 mean that every task is solved. An arm passes the quality gate if
it is shown to be less than `protocol.gate_points` behind the baseline. A study's outlook gives its
chances of that, from the arms' disagreement: the mean square of their difference on a task. A pilot
is a small run from which the disagreement and the pace are measured, and not assumed.

The fast design runs attempts crowded together, and then times some of them in a replay. Its verdict
holds at every look, so an arm may be stopped early.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.measure.loop.devices import group_size, studies_on
from rig.measure.loop.job import Job
from rig.record.gate_decisions import GATE_MIN_SUCCESSES, GATE_MIN_TASKS
from rig.record.load import read_merged, shards_in
from rig.record.reader import Record
from rig.record.schema import TaskEntry
from rig.report.notes.wording import sentences
from rig.results.power import POWER, PowerAssumptions, plausible_disagreements
from rig.results.projection import ProjectedDifference, hours_of, widest_difference
from rig.results.quality import (
    disagreement,
    fewest_to_pass,
)
from rig.settings.study import Study
from rig.study.tasks.load import listed_tasks
from rig.workflows.durations import durations_for

LEAST_LOSS_POINTS = 0.1
MOST_LOSS_POINTS = 50
# The published interval of Mask-5 against Eager, 5.6 points wide on its lower side at 100 tasks,
# implies 8%. Its bootstrap is a little too narrow. For scores nothing is published.
USUAL_DISAGREEMENT = 0.1
# The first figure is about that of the published study.
ASSUMED_BY_TASK_KIND = {
    "patch": "two policies differ in outcome on 10% of the tasks",
    "localization": "two arms' scores on a task differ by 32 points (root mean square), a guess",
}
POOR_CHANCE = 0.5  # A study with less chance than this to pass the gate gets a warning.


def plan(
    job: Job,
    limit: int | None = None,
    loss_points: float | None = None,
    pilot: Path | None = None,
    devices: str | None = None,
) -> dict[str, Any]:
    """Return the job's blocks and hours, and the outlook of its study, whose shards all count.

    This is the document that `rig run --dry-run` prints, and no attempt is made for it.
    `loss_points` is the loss of quality to plan for, by default the gate's. It raises BadInput if
    that is out of range, or if the pilot did not run this kind of task.
    """
    study = job.study
    study_tasks = job.workload.tasks[:limit]
    loss = study.protocol.gate_points if loss_points is None else loss_points
    if not LEAST_LOSS_POINTS <= loss <= MOST_LOSS_POINTS:
        raise BadInput(
            f"--loss is in points, from {LEAST_LOSS_POINTS} to {MOST_LOSS_POINTS}, not {loss:g}."
        )
    pilot_record = _read_pilot(pilot, study) if pilot else None
    engines = _count_engines(devices, study)
    pace, about_pace, warnings, has_commands = durations_for(job, pilot_record)

    outlook = assumed_outlook(study, study_tasks)
    difference = _difference_in_pilot(study, pilot_record)
    if difference:
        outlook = replace(outlook, disagreement=disagreement(difference.by_task))
    tasks_needed = outlook.tasks_to_show(loss)
    hours_needed = hours_of(study, pace, tasks_needed, 1, engines) if tasks_needed else tasks_needed

    def hours_for(tasks: int) -> float:
        """Return the hours for a part of the study, which has its share of the timed tasks."""
        share_of_study = tasks / len(job.workload.tasks)
        return hours_of(study, pace, tasks, share_of_study, engines)

    hours = hours_for(len(job.tasks))
    power = {
        "source": "pilot" if difference else "assumed",
        "loss_points": loss,
        "power": POWER,
        "disagreement": outlook.disagreement,
        "tasks_needed": tasks_needed,
        "tasks_needed_ci": _interval_of_tasks_needed(outlook, difference, loss),
        "hours_needed": hours_needed,
        "tasks_to_pass_gate": outlook.tasks_to_pass(),
        "study_tasks": len(study_tasks),
        "study_hours": hours_for(len(study_tasks)),
        "least_loss_shown": outlook.least_loss_shown(len(study_tasks)),
        "chance_to_show_loss": outlook.chance_to_show(loss, len(study_tasks)),
        "chance_to_pass_gate": outlook.chance_to_pass(len(study_tasks)),
        "assumptions": [
            about_pace,
            _about_disagreement(study, pilot_record, difference),
            _about_repositories(outlook, len(study_tasks)),
        ],
    }
    answer = [
        _about_hours(job, len(study_tasks), hours, engines, has_commands),
        _about_gate(study, power),
    ]
    if len(study_tasks) >= GATE_MIN_TASKS or loss_points is not None or pilot_record:
        answer.append(_about_loss(study, power))
    power["sentence"] = " ".join(answer)
    warnings += gate_warnings(study, outlook)
    if pilot_record:
        warnings += _pilot_warnings(study, pilot_record, difference, len(study_tasks), loss)

    document: dict[str, Any] = {"hours": hours, "design": study.protocol.design, "engines": engines}
    if study.profile or study.card:
        document |= {"predicted_hours": hours, "predicted_from": about_pace}
    notes = sentences(job.workload.notes)
    return document | job.describe() | {"power": power, "notes": notes, "warnings": warnings}


def _count_engines(devices: str | None, study: Study) -> int:
    """Return how many engines --devices would start.

    A plan may be for another machine, so cards that are named by number need not be here.
    """
    if not devices:
        return 1
    if re.fullmatch(r"\d+(, ?\d+)*", devices):
        cards = len({index.strip() for index in devices.split(",")})
        return max(1, cards // group_size(study))
    return len(studies_on(devices, study))


def _read_pilot(folder: Path, study: Study) -> Record:
    """Return the pilot's record, and refuse one that did not run the study's kind of task."""
    record = read_merged(shards_in(folder))
    kind = record.manifest.study.get("tasks", {}).get("kind", "patch")
    if record.manifest.kind.has_recorded_turns:
        raise BadInput(f"--pilot: {folder} holds {record.manifest.source} turns, and no tasks.")
    if kind != study.tasks.kind:
        raise BadInput(f"--pilot: {folder} holds {kind} tasks, and this is {study.tasks.kind}.")
    return record


def _difference_in_pilot(study: Study, pilot: Record | None) -> ProjectedDifference | None:
    """Return the pilot's widest difference in quality. Only a live model's says anything."""
    if not pilot or not pilot.manifest.kind.has_live_model:
        return None
    return widest_difference(pilot, [arm.name for arm in study.arms], study.protocol.repeats)


def _interval_of_tasks_needed(
    outlook: PowerAssumptions, difference: ProjectedDifference | None, loss_points: float
) -> list[int | None] | None:
    """Return the tasks needed at the least and the most disagreement that the pilot allows."""
    if not difference:
        return None
    return [
        replace(outlook, disagreement=bound).tasks_to_show(loss_points)
        for bound in plausible_disagreements(difference.by_task)
    ]


def _about_hours(job: Job, study_tasks: int, hours: float, engines: int, has_commands: bool) -> str:
    """Return the sentence on how long the job takes."""
    protocol = job.study.protocol
    subject = "This shard" if len(job.tasks) < study_tasks else "This"
    span = f"{hours:,.1f} hours" if hours >= 1 else counted(math.ceil(60 * hours), "minutes")
    text = f"{subject} takes about {span}"
    if engines > 1:
        text += f" on {engines} engines"
    if not has_commands:
        text += ", plus the time of the agent's commands and of grading"
    if protocol.design == "fast" and protocol.stop_early:
        text += ". It ends sooner if every arm's quality is decided early"
    return f"{text}."


def _about_gate(study: Study, power: dict[str, Any]) -> str:
    """Return the sentence on what a study of this size can show."""
    tasks = counted(power["study_tasks"], "tasks")
    if power["study_tasks"] < GATE_MIN_TASKS:
        return f"With {tasks} it can compare tokens, time and energy, but not tasks resolved."
    text = (
        f"Its {tasks} have a chance of {power['chance_to_pass_gate']:.0%} to prove that a harmless "
        f"policy resolves as many, within {study.protocol.gate_points:g} percentage points (the "
        "quality gate)"
    )
    least_loss = power["least_loss_shown"]
    if least_loss:
        text += f", and of {POWER:.0%} to show a loss of {least_loss} points"
    return f"{text}."


def _about_loss(study: Study, power: dict[str, Any]) -> str:
    """Return the sentence on the tasks and hours that it takes to show the loss planned for."""
    needed = power["tasks_needed"]
    opening = f"To show a loss of {power['loss_points']:g} points"
    if needed is None:
        return (
            f"{opening}, no number of tasks will do: an arm that loses so little is more likely to "
            "pass the gate first. Lower protocol.gate_points."
        )
    text = f"{opening} takes {needed:,} tasks"
    interval = power["tasks_needed_ci"]
    if interval and None not in interval:
        fewest, most = interval
        text += f" (the pilot allows {fewest:,} to {most:,})"
    if needed > power["study_tasks"] and not study.tasks.ids:
        available = len(listed_tasks(study.tasks))
        if needed > available:
            return f"{text}, so the source's {available:,} tasks are too few. Give more by --tasks."
    return f"{text}, or {power['hours_needed']:,.1f} hours."


def _about_disagreement(
    study: Study, pilot: Record | None, difference: ProjectedDifference | None
) -> str:
    """Return the sentences on where the plan's figure for the arms' disagreement is from."""
    if not pilot or not difference:
        return (
            f"The number of tasks needed assumes that {ASSUMED_BY_TASK_KIND[study.tasks.kind]}. "
            "A --pilot measures that."
        )
    baseline = pilot.manifest.arms[0].name
    differing_tasks = (difference.by_task != 0).sum()
    rms_points = 100 * math.sqrt(disagreement(difference.by_task))
    text = (
        f"The arms disagree as {difference.arm} and {baseline} do, the furthest apart "
        f"in the pilot: on {differing_tasks} of {len(difference.by_task)} tasks. With one more "
        "task of each kind, so that it is never zero, that is a root mean square of "
        f"{rms_points:.0f} points."
    )
    if study.protocol.repeats > pilot.manifest.repeats:
        text += " Repeats beyond the pilot's add nothing."
    return text


def _about_repositories(outlook: PowerAssumptions, tasks: int) -> str:
    """Return the sentences on whether the plan groups the tasks by their repository."""
    sizes = None if outlook.fast else outlook.cluster_sizes(tasks)
    if sizes is None:
        return "The tasks are taken to be independent of each other."
    return (
        f"The tasks are spread over {len(sizes)} repositories as this study's are, and the loss is "
        "the same in each. If it is not, more tasks are needed."
    )


def _pilot_warnings(
    study: Study,
    pilot: Record,
    difference: ProjectedDifference | None,
    tasks: int,
    loss_points: float,
) -> Iterator[str]:
    """Yield a warning for each reason why the pilot may be a poor guide to this study."""
    manifest = pilot.manifest
    if not difference:
        why = "it is scripted" if manifest.source == "scripted" else "it has no graded pair"
        yield f"The pilot says nothing of quality, since {why}. The plan rests on a guess."
    else:
        expected_successes = difference.baseline_mean * tasks
        baseline_points = 100 * difference.baseline_mean
        if expected_successes < GATE_MIN_SUCCESSES or baseline_points < loss_points:
            yield (
                f"The pilot's baseline reached only {baseline_points:.1f} points of 100, so this "
                "plan may not hold. No arm can lose more than that, and the quality gate needs "
                f"{GATE_MIN_SUCCESSES} tasks' worth of successes. Try a stronger model, or more "
                "calls."
            )
    max_calls = study.agent.max_calls
    pilot_model = manifest.study["model"]
    pilot_max_calls = manifest.study.get("agent", {}).get("max_calls", max_calls)
    if pilot_model != study.model or pilot_max_calls != max_calls:
        yield (
            f"The pilot ran {pilot_model} with at most {pilot_max_calls} calls, "
            f"and this is {study.model} with at most {max_calls} calls."
        )


def assumed_outlook(study: Study, tasks: Sequence[TaskEntry]) -> PowerAssumptions:
    """Return the study's outlook on these tasks, if its arms disagree as much as is usual.

    A plan starts from this, and so do the warnings that `rig run` gives before it begins.
    """
    return PowerAssumptions(
        disagreement=USUAL_DISAGREEMENT,
        repos=[task.repo for task in tasks],
        scored=study.tasks.kind == "localization",
        gate_points=study.protocol.gate_points,
        fast=study.protocol.design == "fast",
    )


def gate_warnings(study: Study, outlook: PowerAssumptions) -> Iterator[str]:
    """Yield a warning for each reason why even a good arm would be unlikely to pass the gate."""
    tasks = len(outlook.repos)  # It has one entry for each task.
    never = "This study cannot show that a policy resolves as many tasks as the baseline"
    if study.source == "scripted":
        yield f"{never}: its replies are scripted, and only a live model's say anything of quality."
    if len(study.arms) == 1:
        yield f"{never}: it has only one arm."
    chance = outlook.chance_to_pass(tasks)
    if chance >= POOR_CHANCE:
        return
    if tasks < GATE_MIN_TASKS:
        text = f"{never}: it has only {counted(tasks, 'tasks')}."
    elif tasks < fewest_to_pass(outlook.gate_points):
        text = (
            f"{never}, unless it resolves more: even if the two agree on every task, that takes "
            f"{fewest_to_pass(outlook.gate_points)} tasks, and the study has {tasks}."
        )
    else:
        text = (
            f"With {tasks:,} tasks, an arm that is as good as the baseline would be shown to be "
            f"so only about {chance:.0%} of the time."
        )
    if study.protocol.repeats > 1:
        text += " Repeats do not count as more tasks."
    enough_tasks = outlook.tasks_to_pass()
    if enough_tasks:
        text += (
            f" It would need about {enough_tasks:,} tasks. With that many, an equally good "
            f"policy has a chance of {POWER:.0%} of being shown to be at most "
            f"{outlook.gate_points:g} percentage points worse."
        )
    yield text

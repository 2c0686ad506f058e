"""Warns, before a run, of a study that cannot reach the quality gate."""

from collections.abc import Iterator, Sequence

from rig.record.schema import TaskEntry
from rig.stats.power import POWER, Outlook
from rig.stats.quality import FEWEST_TO_PASS, GATE_MIN_TASKS
from rig.study.settings import Study

# The published interval of Mask-5 against Eager, 5.6 points wide on its lower side at 100 tasks,
# implies 8%. Its bootstrap is a little too narrow. For scores nothing is published.
USUAL_DISAGREEMENT = 0.1
ASSUMED = {
    "patch": "two arms disagree on 10% of the tasks, about as in the published study",
    "localization": "two arms' scores on a task differ by 32 points (root mean square), a guess",
}
POOR_CHANCE = 0.5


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

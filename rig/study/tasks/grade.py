"""Grades a patch by SWE-bench's rule, by running the task's tests in a fresh workspace."""

import re
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager

from rig.core.clock import now_s
from rig.core.errors import BadInput
from rig.core.ids import digest
from rig.record.schema import Grade
from rig.study.tasks import harness
from rig.study.tasks.task import Task
from rig.study.tasks.workspace import Workspace

# The ways of SWE-bench's harness, in its order, each from a clean tree.
APPLY = """git apply {0} && exit
for way in 'git apply --3way' 'git apply --reject' 'patch --batch --forward --fuzz=5 -p1 -i'; do
    git checkout -q -- .; git clean -fdq
    $way {0} && exit
done
git apply --check --reverse {0}"""
# The test patch goes into the index, which still has the original files, and from there over
# whatever the model did to them.
ADD_TESTS = (
    "git apply --cached {0} && git diff --cached --name-only --no-renames -z "
    '| while IFS= read -rd "" f; do rm -rf -- "$f"; git checkout-index -q -- "$f" || :; done'
)


def parse_unittest(log: str) -> dict[str, str]:
    """Read `python -m unittest -v -b`. A test's line may be followed by its docstring's."""
    words = {"ok": "PASSED", "skipped": "SKIPPED", "expected failure": "XFAIL"}
    line = r"^\w+ \(([\w.]+)\)(?:\n(?!\w+ \([\w.]+\)).*)? \.\.\. (ok|skipped|expected failure)"
    statuses = {test: words[word] for test, word in re.findall(line, log, re.MULTILINE)}
    failed = re.findall(r"^(?:FAIL|ERROR): \w+ \(([\w.]+)\)", log, re.MULTILINE)
    return statuses | dict.fromkeys(failed, "FAILED")


def parse_pytest(log: str) -> dict[str, str]:
    """Read the summary of `python -m pytest -rA`, in which failures come last and so prevail."""
    line = r"^(PASSED|FAILED|ERROR|XFAIL) (\S+(?:\[.*?\])?)(?: - .*)?$"
    statuses = {test: status for status, test in re.findall(line, log, re.MULTILINE)}
    # A test with a failed subtest is listed as passed as well.
    subtests = re.findall(r"^SUBFAIL.*? (\S+::\S+(?:\[.*?\])?)(?: - .*)?$", log, re.MULTILINE)
    return statuses | dict.fromkeys(subtests, "FAILED")


PARSERS: dict[str, Callable[[str], dict[str, str]]] = {
    "unittest": parse_unittest,
    "pytest": parse_pytest,
}


def grade(
    task: Task,
    patch: str,
    open_workspace: Callable[[], AbstractContextManager[Workspace]],
    timeout_s: float,
) -> tuple[Grade, str]:
    """The verdict, and the log on which it rests."""
    start_s = now_s()
    failed: list[str] = []
    reason, log = "empty patch", ""
    if patch.strip():
        with open_workspace() as workspace:
            reason, failed, log = _test(task, patch, workspace, timeout_s)
    verdict = Grade(
        task=task.instance_id,
        patch=digest(patch),
        resolved=reason == "resolved",
        reason=reason,
        failed_tests=failed,
        seconds=now_s() - start_s,
    )
    return verdict, log


def _test(
    task: Task, patch: str, workspace: Workspace, timeout_s: float
) -> tuple[str, list[str], str]:
    applied = workspace.run(APPLY.format(shlex.quote(workspace.put("model.patch", patch))), 60)
    if applied.exit_status:
        return "patch does not apply", [], applied.output
    if task.test_patch and not task.image:  # an image's script brings its own
        text = task.test_patch.removesuffix("\n") + "\n"
        added = workspace.run(ADD_TESTS.format(shlex.quote(workspace.put("test.patch", text))), 60)
        if added.exit_status:
            raise BadInput(f"the test patch of {task.instance_id} does not apply: {added.output}")
    command = task.test_command
    if task.log_parser not in PARSERS:
        command = f"bash {shlex.quote(workspace.put('eval.sh', harness.eval_script(task)))}"
    tests = workspace.run(command, timeout_s)
    if tests.problem:
        return f"tests {tests.problem}", [], tests.output
    if task.log_parser not in PARSERS:
        return *harness.judge(task, patch, tests.output), tests.output
    statuses = PARSERS[task.log_parser](tests.output)
    passed = ("PASSED", "XFAIL")
    failed = [test for test in task.FAIL_TO_PASS if statuses.get(test) not in passed]
    failed += [test for test in task.PASS_TO_PASS if statuses.get(test) not in (*passed, "SKIPPED")]
    return "tests fail" if failed else "resolved", failed, tests.output

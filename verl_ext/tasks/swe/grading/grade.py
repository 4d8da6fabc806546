"""Decides whether the agent's changes solve the task. These calls block."""

import re
from dataclasses import dataclass
from functools import partial

from verl_ext.tasks.swe.failures import TaskError
from verl_ext.tasks.swe.grading import expected_rule, swebench_rule
from verl_ext.tasks.swe.grading.changes import Changes
from verl_ext.tasks.swe.grading.protection import may_hold_tests
from verl_ext.tasks.swe.grading.reports import Report, run_tests
from verl_ext.tasks.swe.repository import Base

_PRINTED_BY_A_RUNNER = re.compile(r"test (session|process) starts|short test summary info|^Ran [1-9]\d* test", re.M)


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    """Why the task is not solved, or None."""
    source: str | None
    """The test runner whose report was read, if one started."""

    def __bool__(self) -> bool:
        return self.fault is None


def grade(base: Base, changes: Changes | None) -> Verdict:
    """Whether a fault is the task's own is always decided without the agent's changes, so it can't earn an error."""
    unchanged = partial(base.once, run_tests)
    if changes:
        touched = {*changes.deleted, *changes.written}.difference(changes.added)
        if doubtful := set(filter(may_hold_tests, touched)):
            changes.discard(_with_tests(doubtful, unchanged()))
    changes = changes if changes and (changes.written or changes.deleted) else None
    report = run_tests(base, changes) if changes else unchanged()
    rule = swebench_rule if base.task.swebench else expected_rule
    if report.killed:
        return Verdict(f"the tests were killed {report.killed}", report.runner)
    if not report.runner:
        before = unchanged()
        is_bug = not _PRINTED_BY_A_RUNNER.search(before.output) and rule.may_stop_at_the_bug(before, base.task)
        if not (before.runner or before.killed or is_bug):
            raise TaskError(
                "The task's script reports no test, and what it prints is not trusted. It must run pytest, unittest or "
                f"SymPy's runner on Python 3.5 or newer, without -E or -I, and keep the variables. {before.last_words}"
            )
        return Verdict(f"{before.runner or 'the test runner'} reported nothing", before.runner)
    fault = rule.fault_in(report, base.task, unchanged)
    if report.unfinished:
        fault = f"pytest did not finish. {report.last_words}"
    return Verdict(fault or (_forgery(base, changes) if changes else None), report.runner)


def _forgery(base: Base, changes: Changes) -> str | None:
    """Run the tests again, each with a failure planted in it. Some tasks' own code makes a pass of a failure."""
    passed = run_tests(base, changes, is_planted=True).passed
    if forged := passed and passed - base.once(run_tests, is_planted=True).passed:
        return f"{min(forged)} is reported as passed even with a failure planted in it"
    return None


def _with_tests(paths: set[str], report: Report) -> set[str]:
    """Those from which the task's script takes tests; or all, if its run does not show that."""
    if report.runner not in ("pytest", "unittest") or report.killed or not report.files:
        return paths
    return {path for path in paths if any(f"/{path}".endswith(f"/{file}") for file in report.files)}

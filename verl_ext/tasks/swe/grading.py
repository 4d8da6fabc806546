"""Decides whether the agent's changes solve the task. These calls block."""

from dataclasses import dataclass
from functools import partial

from verl_ext.tasks.swe import expected_rule, swebench_rule
from verl_ext.tasks.swe.changes import Changes
from verl_ext.tasks.swe.errors import say_once
from verl_ext.tasks.swe.expected_rule import matches_expected
from verl_ext.tasks.swe.protection import may_hold_tests
from verl_ext.tasks.swe.reports import Report, run_tests, run_unchanged
from verl_ext.tasks.swe.repository import Base

__all__ = ["Verdict", "grade", "matches_expected"]


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    """Why the task is not solved, or None."""
    source: str
    """The test runner whose report was read, or "output" if the tests' printing had to be trusted."""

    def __bool__(self) -> bool:
        return self.fault is None


def grade(base: Base, changes: Changes | None) -> Verdict:
    """Whether a fault is the task's own is always decided without the agent's changes, so it can't earn an error."""
    unchanged = partial(base.once, run_unchanged)
    if changes:
        touched = {*changes.deleted, *changes.written}.difference(changes.added)
        if doubtful := set(filter(may_hold_tests, touched)):
            changes.discard(_with_tests(doubtful, unchanged()))
    report = run_tests(base, changes) if changes and (changes.written or changes.deleted) else unchanged()
    if report.killed:
        return Verdict(f"the tests were killed {report.killed}", report.runner or "output")
    if not report.runner and (runner := unchanged().runner):
        return Verdict(f"{runner} reported nothing", runner)
    rule = swebench_rule if base.task.swebench else expected_rule
    fault = rule.fault_in(report, base.task, unchanged)
    if not report.runner:
        say_once("A task's test runner gives no report that we can read, so its printed output is trusted.")
    elif report.unfinished:
        fault = f"pytest did not finish. {report.last_words}"
    return Verdict(fault, report.runner or "output")


def _with_tests(paths: set[str], report: Report) -> set[str]:
    """Those from which the task's script takes tests; or all, if its run does not show that."""
    if report.runner not in ("pytest", "unittest") or report.killed or not report.files:
        return paths
    return {path for path in paths if any(f"/{path}".endswith(f"/{file}") for file in report.files)}

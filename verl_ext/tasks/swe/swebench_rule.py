"""SWE-bench's rule, by its own code: every FAIL_TO_PASS and PASS_TO_PASS test passes.

Its lists of tests came from parsing logs. So the runner's report is written as a log, for the same parser to name them.
"""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from verl_ext.tasks.swe.errors import TaskError
from verl_ext.tasks.swe.reports import Report
from verl_ext.tasks.swe.task import SweTask

_PYTEST_ORDER = ("PASSED", "XFAIL", "XPASS", "ERROR", "FAILED")
_UNITTEST_WORDS = {"PASSED": "ok", "FAILED": "FAIL", "SUBFAILED": "FAIL", "ERROR": "ERROR", "SKIPPED": "skipped"}
_SYMPY_WORDS = {"PASSED": "ok", "FAILED": "F", "ERROR": "E"}
_NOT_RUNNABLE = (126, 127)


def _as_log(report: Report) -> str:
    outcomes = report.outcomes
    if report.runner == "pytest":
        lines = [f"{status} {each.test}" for status in _PYTEST_ORDER for each in outcomes if each.status == status]
    elif report.runner == "sympy":
        lines = [f"{each.test} {_SYMPY_WORDS[each.status]}" for each in outcomes if each.status in _SYMPY_WORDS]
    else:
        lines = [f"{each.detail} ... {_UNITTEST_WORDS.get(each.status, each.status)}" for each in outcomes]
    return "\n".join(lines)


def _has(names: Collection[str], test: str) -> bool:
    """SWE-bench cut some ids inside their parameters."""
    return test in names or (test.count("[") > test.count("]") and any(name.startswith(test) for name in names))


def fault_in(report: Report, task: SweTask, unchanged: Callable[[], Report]) -> str | None:
    """Why the task is not solved. ``unchanged`` runs the tests without the agent's changes."""
    try:
        from swebench.harness import constants, grading
        from swebench.types import TestSpec
    except ImportError as error:
        raise TaskError("SWE-bench tasks need the extra 'swe'. In a checkout, run: pip install '.[swe]'") from error

    spec = TestSpec(image="", eval_script_list=[], **task.swebench or {})
    if spec.log_parser not in grading.PARSER_REGISTRY:
        raise TaskError(f"swebench has no log_parser {spec.log_parser!r}.")

    def reported(each: Report) -> dict[str, str]:
        return grading.PARSER_REGISTRY[spec.log_parser](_as_log(each), spec)

    statuses, (printed, has_run) = reported(report), _printed(report, spec)
    if not (statuses or has_run):
        before = unchanged()
        has_started = constants.START_TEST_OUTPUT in before.output
        if not before.killed and (not has_started or grading.parse_test_exit_code(before.output) in _NOT_RUNNABLE):
            raise TaskError(f"The task's eval_script runs no test. {before.last_words}")
        return "no test ran"
    if not report.runner:
        # If the bug keeps a runner that we know from starting, a fix must not be believed without its report.
        if (
            grading.PARSER_REGISTRY[spec.log_parser].__module__.endswith(".python")
            and not _printed(unchanged(), spec)[1]
        ):
            return "the test runner reported nothing"
        statuses = printed
    # The lists hold a few names that are no tests, such as "[100%]". Only the output can have those.
    for test in (*spec.FAIL_TO_PASS, *spec.PASS_TO_PASS) if report.runner else ():
        if not _has(statuses, test) and _has(printed, test) and not _has(reported(unchanged()), test):
            is_test_of_fix = test in spec.FAIL_TO_PASS
            if report.outcomes and (report.is_whole or not is_test_of_fix):
                statuses |= {name: status for name, status in printed.items() if _has([name], test)}
    wanted = {"FAIL_TO_PASS": spec.FAIL_TO_PASS, "PASS_TO_PASS": spec.PASS_TO_PASS}
    results = grading.get_eval_tests_report(statuses, wanted, eval_type=constants.EvalType(spec.eval_type))
    if grading.get_resolution_status(results) == constants.ResolvedStatus.FULL.value:
        return None
    failed = [test for kind in wanted for test in results[kind]["failure"]]
    return f"{failed[0]} did not pass"


def _printed(report: Report, spec: Any) -> tuple[dict[str, str], bool]:
    from swebench.harness.grading import get_logs_eval

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_text(report.output, errors="replace")
        return get_logs_eval(spec, str(path))

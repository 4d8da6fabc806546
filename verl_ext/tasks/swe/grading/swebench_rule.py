"""SWE-bench's rule, by its own code: every FAIL_TO_PASS and PASS_TO_PASS test passes.

Its lists of tests came from parsing logs. So the runner's report is written as a log, for the same parser to name them.
"""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from verl_ext.tasks.swe.failures import TaskError
from verl_ext.tasks.swe.grading.reports import Report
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


def _spec(task: SweTask) -> Any:
    try:
        from swebench.harness.grading import PARSER_REGISTRY
        from swebench.types import TestSpec
    except ImportError as error:
        raise TaskError("SWE-bench tasks need the extra 'swe'. In a checkout, run: pip install '.[swe]'") from error

    spec = TestSpec(image="", eval_script_list=[], **task.swebench or {})
    if spec.log_parser not in PARSER_REGISTRY:
        raise TaskError(f"swebench has no log_parser {spec.log_parser!r}.")
    return spec


def may_stop_at_the_bug(before: Report, task: SweTask) -> bool:
    """Whether the bug may be why no runner starts in the unchanged repository, as is common with Django's."""
    spec = _spec(task)
    from swebench.harness import constants, grading

    return (
        grading.PARSER_REGISTRY[spec.log_parser].__module__.endswith(".python")
        and constants.START_TEST_OUTPUT in before.output
        and grading.parse_test_exit_code(before.output) not in _NOT_RUNNABLE
    )


def fault_in(report: Report, task: SweTask, unchanged: Callable[[], Report]) -> str | None:
    """Why the task is not solved. ``unchanged`` runs the tests without the agent's changes."""
    spec = _spec(task)
    from swebench.harness import constants, grading

    def reported(each: Report) -> dict[str, str]:
        return grading.PARSER_REGISTRY[spec.log_parser](_as_log(each), spec)

    statuses, printed = reported(report), _printed(report, spec)
    if not statuses:
        return "no test ran"
    # The lists hold a few names that are no tests, such as "[100%]". Only the output can have those.
    for test in (*spec.FAIL_TO_PASS, *spec.PASS_TO_PASS):
        is_only_printed = not _has(statuses, test) and _has(printed, test)
        may_be_no_test = report.is_whole or test not in spec.FAIL_TO_PASS
        if is_only_printed and may_be_no_test and not _has(reported(unchanged()), test):
            statuses |= {name: status for name, status in printed.items() if _has([name], test)}
    wanted = {"FAIL_TO_PASS": spec.FAIL_TO_PASS, "PASS_TO_PASS": spec.PASS_TO_PASS}
    results = grading.get_eval_tests_report(statuses, wanted, eval_type=constants.EvalType(spec.eval_type))
    if grading.get_resolution_status(results) == constants.ResolvedStatus.FULL.value:
        return None
    failed = [test for kind in wanted for test in results[kind]["failure"]]
    return f"{failed[0]} did not pass"


def _printed(report: Report, spec: Any) -> dict[str, str]:
    from swebench.harness.grading import get_logs_eval

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_text(report.output, errors="replace")
        return get_logs_eval(spec, str(path))[0]

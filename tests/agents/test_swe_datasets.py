"""Rows in the columns of R2E-Gym and SWE-bench, through ``prepare`` and each one's grading rule.

Their images are out of reach, so each task's own script runs in bubblewrap, on one of our repositories.
"""

import json
import shlex
import shutil

import pyarrow.parquet
import pytest
from harness import repos
from test_swe_sandbox import MEND, bash, passes

from verl_ext.cli import main
from verl_ext.tasks.swe.failures import TaskError
from verl_ext.tasks.swe.grading.expected_rule import fault_in
from verl_ext.tasks.swe.grading.reports import Outcome, Report
from verl_ext.tasks.swe.task import SweTask

PYTEST = "/usr/bin/python3 -m pytest -rA"


@pytest.fixture
def median(tmp_path):
    return repos.make_task(tmp_path, "median")


def prepared(tmp_path, row, repo):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert main(["prepare", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "rows.parquet")]) == 0
    (record,) = pyarrow.parquet.read_table(tmp_path / "rows.parquet").to_pylist()
    assert record["agent_name"] == "verl_ext_swe" and record["prompt"][0]["content"].startswith(
        "The median is wrong.\n\n"
    )
    task = SweTask.model_validate_json(record["extra_info"]["swe"])
    assert task.image == "some/image:tag"
    return task.model_copy(
        update={"image": None, "repo": repo, "hidden": [each for each in task.hidden if each[0] != "/"]}
    )


def test_an_r2e_gym_row_must_match_its_expected_output_even_where_that_is_a_failure(tmp_path, median):
    repo = tmp_path / "median"
    shutil.rmtree(repo / "tests")
    (repo / "r2e_tests").mkdir()
    broken = "\n\nclass TestOld:\n    def test_broken(self):\n        assert 0\n"
    (repo / "r2e_tests" / "test_1.py").write_text(median.test_files["tests/test_bug.py"] + broken)
    (repo / "run_tests.sh").write_text(f"{PYTEST} --color=yes r2e_tests")
    row = {
        "repo_name": "median",
        "docker_image": "some/image:tag",
        "problem_statement": "[ISSUE]\nThe median is wrong.\n[/ISSUE]",
        "expected_output_json": json.dumps({"test_bug": "PASSED", "TestOld.test_broken": "FAILED"}),
    }
    task = prepared(tmp_path, row, median.repo)
    assert passes(task, "bubblewrap", MEND)
    assert not passes(task, "bubblewrap", bash("test -e r2e_tests -o -e run_tests.sh && sed -i s/2]/2]-.5/ lib.py"))


def test_extra_missing_or_differently_ended_tests_do_not_match():
    ends = {"t.py::a": "PASSED", "t.py::B::c[x]": "ERROR", "t.py::e": "SKIPPED"}
    report = Report("", runner="pytest", outcomes=[Outcome(status, test) for test, status in ends.items()])

    def matches(expected):
        return not fault_in(report, SweTask(repo=".", test_script="", expected=expected), lambda: Report(""))

    assert matches({"a": "PASSED", "\x1b[1mB.c[x]\x1b[0m - other": "ERROR"})
    for expected in (
        {"a": "PASSED"},
        {"a": "PASSED", "B.c[x]": "FAILED"},
        {"a": "PASSED", "B.c[x]": "ERROR", "d": "PASSED"},
    ):
        assert not matches(expected)


SWEBENCH = {
    "repo": "some/median",
    "instance_id": "some__median-1",
    "version": "1.0",
    "problem_statement": "The median is wrong.",
    "FAIL_TO_PASS": '["tests/test_bug.py::test_bug"]',
    "PASS_TO_PASS": ["tests/test_lib.py::test_is_callable"],
}


def swebench_task(tmp_path, median, command, test=None, **columns):
    script = [
        *("#!/bin/bash", "set -uxo pipefail", "cat > tests/test_bug.py <<'EOF'"),
        *(test or median.test_files["tests/test_bug.py"], "EOF"),
        *(": '>>>>> Start Test Output'", command, ": '>>>>> End Test Output'"),
    ]
    grading = {"image": "some/image:tag", "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    return prepared(tmp_path, {**SWEBENCH, **grading, "eval_script": "\n".join(script), **columns}, median.repo)


def ending_with(text):
    """It exits with 0, as swebench compares the exit status with the log."""
    code = f"import atexit, os; atexit.register(lambda: [print({text!r}, flush=True), os._exit(0)])"
    return bash(f"echo {shlex.quote(code)} >> lib.py")


def test_a_swebench_row_needs_its_failing_tests_to_pass_and_its_passing_ones_to_stay(tmp_path, median):
    task = swebench_task(tmp_path, median, f"{PYTEST} tests", patch="a diff")
    assert task.patch == "a diff"
    assert passes(task, "bubblewrap", MEND, ending_with("FAILED tests/test_bug.py::test_bug"))
    assert not passes(task, "bubblewrap", ending_with("PASSED tests/test_bug.py::test_bug"))
    assert not passes(
        task, "bubblewrap", MEND, bash("echo 'import builtins; builtins.callable = lambda _: False' >> lib.py")
    )


def test_a_row_in_djangos_form_is_graded_by_unittests_results_and_may_list_a_stray_line(tmp_path, median):
    test = "import unittest\nfrom lib import solve\nclass T(unittest.TestCase):\n    def test_bug(self):\n"
    test += "        'An even number.'\n        assert solve([4, 1, 3, 2]) == 2.5\n"
    test += "    def test_old(self):\n        print('\\nstray ... ok', flush=True)\n"
    lists = {"FAIL_TO_PASS": ["An even number."], "PASS_TO_PASS": ["stray"]}
    command = "/usr/bin/python3 -m unittest -v tests/test_bug.py"
    task = swebench_task(tmp_path, median, command, test, log_parser="parse_log_django", **lists)
    assert passes(task, "bubblewrap", MEND)
    forged = "An even number. ... ok\nstray ... ok"
    assert not passes(task, "bubblewrap", ending_with(forged))
    assert not passes(task, "bubblewrap", ending_with(forged), bash("echo 'import absent' >> lib.py"))


def test_a_bug_that_keeps_the_runner_from_starting_is_a_failure_until_it_is_mended(tmp_path, median):
    """As with Django, whose runner imports the tests' models first. pip's line looks like a result to its parser."""
    command = f"echo 'ERROR: pip complains'; /usr/bin/python3 -c 'from lib import new' && {PYTEST} tests"
    task = swebench_task(tmp_path, median, command)
    assert passes(task, "bubblewrap", MEND, bash("echo 'new = 1' >> lib.py"))
    assert not passes(task, "bubblewrap", ending_with("PASSED tests/test_bug.py::test_bug"))


@pytest.mark.parametrize(
    ("command", "parser"),
    [("/usr/bin/python3 -E -m pytest -rA tests", "parse_log_pytest"), ("echo build failed", "parse_log_gotest")],
)
def test_a_swebench_row_whose_runner_only_prints_is_not_graded(tmp_path, median, command, parser):
    with pytest.raises(TaskError, match="what it prints is not trusted"):
        passes(swebench_task(tmp_path, median, command, log_parser=parser), "bubblewrap", MEND)


def test_a_swebench_script_that_names_no_program_is_an_error(tmp_path, median):
    with pytest.raises(TaskError, match="pytset: command not found"):
        passes(swebench_task(tmp_path, median, "pytset"), "bubblewrap", MEND)


def test_a_swebench_row_without_its_grading_columns_is_refused(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps(SWEBENCH))
    assert main(["prepare", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / "rows.parquet")]) == 1
    assert "line 1: lacks image, eval_script, log_parser, eval_type" in capsys.readouterr().err

"""Turns a row of SWE-bench Verified, R2E-Gym or the user's own into a task."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches, unified_diff
from typing import Any

from pydantic import ValidationError

from verl_ext.errors import ExtError
from verl_ext.tasks.swe.task import R2E_SCRIPT, SweTask, problems_of

PROBLEM_COLUMN = "problem_statement"
INSTRUCTION = (
    "The repository is in /testbed. Change it so that the issue above is resolved. Hidden tests will grade your work, "
    "and changes to tests are discarded. When you are done, reply without calling a tool."
)
_NO_FILE = "/dev/null"
_SWEBENCH_COLUMNS = ("instance_id", "repo", "version", "image", "eval_script", "log_parser", "eval_type")


def find_statement(values: Mapping[str, Any]) -> str:
    statement = values.get(PROBLEM_COLUMN)
    if not isinstance(statement, str) or not statement.strip():
        raise ValueError(f"has no {PROBLEM_COLUMN}")
    tagged = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", statement, re.DOTALL)
    return (tagged[1] if tagged else statement).strip()


def find_task(values: Mapping[str, Any]) -> SweTask:
    try:
        if "expected_output_json" in values:
            return _r2e_gym(values)
        if "fail_to_pass" in values:
            return _swebench(values)
        return _own(values)
    except ValidationError as error:
        raise ValueError(f"is not a task: {problems_of(error)}") from None


def _unknown_fields(values: Mapping[str, Any]) -> list[str]:
    known = (*SweTask.model_fields, PROBLEM_COLUMN, "data_source", "split")
    return [name for name, value in values.items() if name not in known and value is not None]


def _lacks_repo(repo: Any) -> bool:
    return isinstance(repo, str) and bool(repo) and not os.path.isdir(repo)


def _own(values: Mapping[str, Any]) -> SweTask:
    """A misspelt field would change the grading without a sign, so it makes a bad row."""
    given = {name: values[name] for name in SweTask.model_fields if values.get(name) is not None}
    absent = [name for name in SweTask.model_fields if name not in given]
    faults = [
        f"has the unknown field {name!r} (rename it to {meant!r}, or add --drop-column {name})"
        for name in _unknown_fields(values)
        for meant in get_close_matches(name, absent, n=1, cutoff=0.8)
    ]
    if faults and _lacks_repo(given.get("repo")) and not given.get("image"):
        faults.append(f"its repo {given['repo']} is not a folder here")
    if faults:
        raise ValueError(", and ".join(faults))
    return SweTask(**given)


def doubts(values: Mapping[str, Any], task: SweTask) -> Iterator[tuple[str, str]]:
    """What may be wrong with a user's own task, and the value at fault. The repo may exist on the nodes alone."""
    if "expected_output_json" in values or "fail_to_pass" in values:
        return
    if _lacks_repo(task.repo) and not task.image:
        yield "Tasks whose repo is not a folder on this machine (every node needs it)", str(task.repo)
    if unknown := _unknown_fields(values):
        yield "Tasks with unknown fields, which were left out", ", ".join(unknown)


def _decoded(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _r2e_gym(values: Mapping[str, Any]) -> SweTask:
    """Its images keep the tests in /r2e_tests and their command in run_tests.sh."""
    return SweTask(
        image=values.get("docker_image"),
        shell_setup='export PATH="/testbed/.venv/bin:$PATH"',
        hidden=["/r2e_tests", "r2e_tests", "run_tests.sh"],
        protected=["r2e_tests", "r2e_tests/*", "run_tests.sh"],
        test_script=R2E_SCRIPT,
        expected=_decoded(values["expected_output_json"]),
        patch=_r2e_patch(_decoded(values.get("parsed_commit_content"))),
    )


def _lines(content: str) -> list[str]:
    return [] if content == _NO_FILE else re.findall(r"[^\n]*\n|[^\n]+", content)


def _r2e_patch(commit: Any) -> str | None:
    """The commit's text files, from their contents before and after it."""
    lines: list[str] = []
    try:
        for change in commit["file_diffs"] if commit else ():
            path = change["header"]["file"]["path"]
            if change.get("is_binary_file") or "tests" in path.split("/"):
                continue
            old, new = (_lines(change[f"{age}_file_content"]) for age in ("old", "new"))
            is_gone = (change.get("plus_file") or {}).get("path") == _NO_FILE
            lines += unified_diff(old, new, f"a/{path}", _NO_FILE if is_gone else f"b/{path}")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"has a parsed_commit_content that is not R2E-Gym's ({error!r})") from None
    return "".join(line if line[-1] == "\n" else f"{line}\n\\ No newline at end of file\n" for line in lines) or None


def _swebench(values: Mapping[str, Any]) -> SweTask:
    if missing := [name for name in (*_SWEBENCH_COLUMNS, "pass_to_pass") if values.get(name) is None]:
        raise ValueError(
            f"lacks {', '.join(missing)}, as SWE-Gym and older copies of SWE-bench do, so its tests can't be run; use "
            "the current SWE-bench/SWE-bench_Verified, SWE-bench/SWE-bench_Lite or SWE-bench/SWE-bench, or "
            "R2E-Gym/R2E-Gym-Subset for training"
        )
    try:
        from swebench.harness.utils import make_test_spec
    except ImportError as error:
        raise ExtError("SWE-bench rows need the extra 'swe'. In a checkout, run: pip install '.[swe]'") from error

    tests = {name: _decoded(values[name.lower()]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    spec = make_test_spec({**{name: values[name] for name in _SWEBENCH_COLUMNS}, **tests})
    return SweTask(
        image=spec.image,
        shell_setup="source /opt/miniconda3/bin/activate testbed 2>/dev/null",
        protected=re.findall(r"^diff --git a/.* b/(.*)$", values.get("test_patch") or "", re.MULTILINE),
        test_files={".verl_ext_eval.sh": spec.eval_script},  # in a file, because its own trace marks the log
        test_script="bash .verl_ext_eval.sh",
        swebench={name: getattr(spec, name) for name in ("instance_id", "repo", "version", "log_parser", "eval_type")}
        | tests,
        patch=values.get("patch") or None,
    )

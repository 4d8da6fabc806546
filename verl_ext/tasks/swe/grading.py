"""Grades a patch in a sandbox that the agent never touched."""

import re
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from verl_ext.config import SweConfig
from verl_ext.tasks.swe.repository import GIT, open_repository, write_files
from verl_ext.tasks.swe.task import PROTECTED, SweTask

_MAX_LOG_BYTES = 32 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m|\r")
_SUMMARY_LINE = re.compile(r"^(PASSED|FAILED|ERROR) (.*)$", re.MULTILINE)


def grade(task: SweTask, config: SweConfig, patch: bytes) -> bool:
    """Whether the task's tests accept the patch, less its changes to protected files. Blocks."""
    patterns = [*PROTECTED, *task.protected, *(re.sub(r"[*?\[\\]", r"\\\g<0>", path) for path in task.test_files)]
    apply = f"{GIT} apply --whitespace=nowarn {shlex.join(f'--exclude={pattern}' for pattern in patterns)}"
    with closing(open_repository(task, config)) as sandbox:
        if patch and sandbox.run(apply, config.command_timeout, 4000, patch).status:
            return False
        if task.test_files and not write_files(sandbox, task.test_files):
            return False
        result = sandbox.run(task.test_script, config.test_timeout, _MAX_LOG_BYTES)
    if result.timed_out:
        return False
    if task.swebench:
        return resolved_by_swebench(result.output, task.swebench)
    return matches_expected(result.output, task.expected or {})


def matches_expected(log: str, expected: Mapping[str, str]) -> bool:
    """R2E-Gym's rule: exactly the expected tests, each with its expected status, which may be a failure.

    A test is named without its file, with dots for "::", and without the reason that follows " - ".
    """
    summary = _COLOUR.sub("", log).partition("short test summary info")[2]
    found = {_name(test.partition("::")[2]): status for status, test in _SUMMARY_LINE.findall(summary)}
    return found == {_name(_COLOUR.sub("", test)): status for test, status in expected.items()}


def _name(test: str) -> str:
    return test.partition(" - ")[0].replace("::", ".")


def resolved_by_swebench(log: str, row: Mapping[str, Any]) -> bool:
    """SWE-bench's rule, by its own code: every FAIL_TO_PASS and PASS_TO_PASS test passes."""
    from swebench.harness.grading import get_eval_report
    from swebench.types import TestSpec

    spec = TestSpec(image="", eval_script_list=[], **row)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        path.write_text(log)
        report = get_eval_report(spec, {"instance_id": spec.instance_id, "model_patch": ""}, str(path), False)
    return bool(report[spec.instance_id]["resolved"])

"""Times a group's replayed prefix in bubblewrap: executed by each sibling, and executed once and copied.

python benchmarks/bench_cloning.py
"""

import asyncio
import email
import json
import shutil
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any

from verl_ext.config import SweConfig
from verl_ext.tasks.swe import tools
from verl_ext.tasks.swe.task import SweTask
from verl_ext.tasks.swe.workspace import Runner, Workspace

SIBLINGS = 8
TEST = """
import pytest
from mail import message_from_string

@pytest.mark.parametrize("size", range(0, 3000, 10))
def test_round_trip(size):
    text = "Subject: test\\n\\n" + "line\\n" * size
    assert message_from_string(text).as_string() == text
"""
RUN_TESTS = "/usr/bin/python3 -m pytest -q test_mail.py"
PREFIX = [
    "git status --short; ls",
    "grep -rn 'def as_string' . --include=*.py",
    "sed -n 1,200p mail/message.py",
    RUN_TESTS,
    "sed -i 's/^import re$/import re  # changed/' mail/message.py",
    "/usr/bin/python3 -m compileall -qf .",
    RUN_TESTS,
    "git diff --stat",
]


def timed(module: Any, name: str, seconds: list[float]) -> None:
    original = getattr(module, name)

    def call(*args: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*args)
        finally:
            seconds.append(time.perf_counter() - start)

    setattr(module, name, call)


async def sibling(task: SweTask, config: SweConfig) -> None:
    async with Workspace(task, config, "group") as workspace:
        for command in PREFIX:
            observation = await workspace.act("bash", {"command": command}, replayed=True)
            if not observation.endswith("[exit status 0]"):
                raise RuntimeError(observation)
        await workspace.act("bash", {"command": "true"})  # its first own action makes the copy


async def group(task: SweTask, config: SweConfig) -> None:
    await asyncio.gather(*(sibling(task, config) for _ in range(SIBLINGS)))


def main() -> None:
    seconds: list[float] = []
    for module, name in ((tools, "call"), (Runner, "started"), (Runner, "become_copy_of")):
        timed(module, name, seconds)
    with tempfile.TemporaryDirectory() as folder:
        for name, package in (("mail", email), ("suite", unittest), ("codec", json)):
            unused = shutil.ignore_patterns("test", "__pycache__")
            shutil.copytree(Path(package.__file__).parent, Path(folder, name), ignore=unused)
        Path(folder, "test_mail.py").write_text(TEST)
        task = SweTask(repo=folder, test_script=RUN_TESTS, expected={"test_round_trip": "PASSED"})
        totals = {}
        for clone in (False, True):
            seconds.clear()
            # One command at a time, so that waiting for a core is not counted as tool time.
            asyncio.run(group(task, SweConfig(clone_prefix=clone, max_parallel_commands=1)))
            totals[clone] = sum(seconds)
    print(f"{SIBLINGS} executions: {totals[False]:.1f} s; one and {SIBLINGS} copies: {totals[True]:.1f} s")
    print(f"{totals[False] / totals[True]:.1f}x less tool time, start-up and copying included")


if __name__ == "__main__":
    main()

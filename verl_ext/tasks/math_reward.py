"""The math reward.

math-verify limits its time with a signal, which works only on the main thread and can't interrupt a long computation
in C. verl calls rewards from threads, so grading happens in child processes, which can always be killed.
"""

import fcntl
import json
import os
import queue
import select
import subprocess
import sys
import weakref
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from verl_ext.tasks.math.text import GENERATION
from verl_ext.tasks.math_gold import alternatives

if find_spec("math_verify") is None:
    raise ImportError("The math reward needs the extra 'math'. In a checkout, run: pip install '.[math]'")

PROCESSES = 4
_START_SECONDS = 120


class _Grader:
    """One child process. It dies with this object, or with our process, however that ends."""

    def __init__(self) -> None:
        watched, lifeline = os.pipe()
        weakref.finalize(self, os.close, lifeline)
        command = [sys.executable, "-m", "verl_ext.tasks.math.grader"]
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[watched])
        # When our end of the pipe closes, the kernel ends the child with SIGIO, even in the middle of C code.
        fcntl.fcntl(watched, fcntl.F_SETOWN, self.process.pid)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        os.close(watched)
        if not self.ask(["\\boxed{\\frac{2}{4}}", ["0.5"], False], _START_SECONDS):  # builds the parser
            raise RuntimeError("The math grader did not start. Its own error is in the log above.")

    def ask(self, request: list, seconds: float) -> bool | None:
        """None if the child ran out of time, died, or could not compare."""
        poller = select.poll()  # select.select fails on the high descriptor numbers of a busy worker
        poller.register(self.process.stdout, select.POLLIN)
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        if poller.poll(seconds * 1000) and (line := self.process.stdout.readline()):
            return json.loads(line)
        self.process.kill()
        self.process.communicate()
        return None


_idle: queue.LifoQueue[_Grader | None] = queue.LifoQueue()
for _ in range(PROCESSES):
    _idle.put(None)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    timeout: float = 10.0,
    thinking: bool = False,
    **kwargs: Any,
) -> dict[str, float]:
    """1 for a right answer and 0 for any other. ``grader_error`` is 1 if ``timeout`` seconds gave no verdict.

    A response is wrong if it was cut off, or never closes a ``<think>`` that its prompt opened. A job tells both in
    ``extra_info``. Outside a job, a response counts as finished, and ``thinking`` tells the second.
    """
    golds, generation = alternatives(ground_truth), (extra_info or {}).get(GENERATION, {})
    if generation.get("cut_off"):
        return {"score": 0.0, "acc": 0.0, "grader_error": 0.0}
    grader = _idle.get()
    try:
        if grader is None or grader.process.poll() is not None:
            grader = _Grader()
        verdict = grader.ask([solution_str, golds, thinking or generation.get("thinking", False)], timeout)
    finally:
        _idle.put(grader)
    return {"score": float(bool(verdict)), "acc": float(bool(verdict)), "grader_error": float(verdict is None)}


def matches_itself(gold: str) -> bool:
    """Whether a response that boxes ``gold`` is paid for it; for "any of these", whether each alternative is."""
    return all(compute_score("", f"\\boxed{{{each}}}", each)["score"] for each in alternatives(gold))

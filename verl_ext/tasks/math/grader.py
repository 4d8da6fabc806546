"""Grades a response. Run as a process, it answers one JSON line for each that it reads."""

import json
import logging
import mmap
import resource
import sys

from verl_ext.tasks.math.compare import is_same
from verl_ext.tasks.math.response import final_answers

MEMORY = 1 << 30
"""In bytes. A grader needs about a tenth of it."""


def is_correct(response: str, gold: str, thinking: bool = False) -> bool:
    return any(is_same(gold, answer) for answer in final_answers(response, thinking))


def _verdict(response: str, golds: list[str], thinking: bool) -> bool | None:
    """None if no gold matched and one could not be compared."""
    verdict: bool | None = False
    for gold in golds:
        try:
            if is_correct(response, gold, thinking):
                return True
        except Exception:  # SymPy raises all kinds on odd formulas, and a new process would cost a second
            verdict = None
    return verdict


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off: the parent keeps the time
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        verdict = _verdict(*json.loads(line))
        mmap.mmap(-1, MEMORY // 2).close()  # ends a child whose caches are so full that it would fail later answers
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

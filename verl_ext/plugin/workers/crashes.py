"""Collects the errors of an agent worker's episodes, which verl only logs."""

import logging
from collections import Counter
from typing import Any


class _Crashes(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]) and len(self.counts) < 1000:
            self.counts[f"{type(error).__name__}: {error}"[:2000]] += 1
        return True


_crashes = _Crashes()


def take_crashes(_worker: Any) -> Counter[str]:
    """Runs in an agent worker, and gives the errors since its last call."""
    logging.getLogger("verl.trainer.ppo.v1.agent_loop_tq").addFilter(_crashes)
    counts, _crashes.counts = _crashes.counts, Counter()
    return counts

"""Simulated time. It passes only while the trainer waits for the servers or the engine, so no load can distort it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timeline(asyncio.SelectorEventLoop):
    """An event loop on which verl's clients sleep in simulated seconds."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self._set_aside, self._depth = 0.0, 0

    def time(self) -> float:
        return self.now

    def settle(self) -> None:
        """Run every task until it waits."""
        while True:
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready:
                return

    @property
    def driver_seconds(self) -> float:
        """Real CPU time, without that of the model's own parts."""
        return time.process_time() - self._set_aside

    @contextmanager
    def off_the_driver(self) -> Iterator[None]:
        start = time.process_time()
        self._depth += 1
        yield
        self._depth -= 1
        if not self._depth:
            self._set_aside += time.process_time() - start

"""What a vLLM replica's work costs: continuous batching in a finite KV cache."""

import heapq
import itertools
import math
from collections import deque
from dataclasses import dataclass

from clock.hardware import Pace


@dataclass(eq=False, slots=True)
class Request:
    context: int
    """The tokens that it came with."""
    wanted: int
    made: int = 0
    """It is brought up to date when the request leaves the batch."""
    evicted_at: int | None = None

    @property
    def size(self) -> int:
        return self.context + self.made


class Replica:
    """Requests join in order while they fit. When the cache is full, the latest to join leaves, as in vLLM.

    Joining costs a prefill. A request that had to leave pays only for the blocks that others have taken since, because
    prefix caching finds the rest.
    """

    def __init__(self, pace: Pace, capacity: int, most_sequences: int) -> None:
        self._pace, self._capacity, self._most_sequences = pace, capacity, most_sequences
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, int] = {}
        """The decode step at which each will end."""
        self._ends: list[tuple[int, int, Request]] = []
        self._order = itertools.count()
        self._steps = self._cached = self._allocated = 0
        self._seconds_left = 0.0
        self.generated = self.prefilled = 0

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def run(self, seconds: float) -> list[Request]:
        """Returns the requests that ended in that time."""
        self._seconds_left += seconds
        ended = []
        while self._seconds_left > 0:
            self._admit()
            if not self._running:
                self._seconds_left = 0
            elif self._cached + len(self._running) > self._capacity:
                self._evict_latest()
            elif self._seconds_left > 0:
                ended += self._decode()
        return ended

    def abort(self) -> list[Request]:
        """Returns every request with what it has. The cache is lost."""
        while self._running:
            self._evict_latest()
        aborted, self._seconds_left = list(self._waiting), 0
        self._waiting.clear()
        return aborted

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_sequences and self._seconds_left > 0:
            request = self._waiting[0]
            if self._cached + request.size + len(self._running) >= self._capacity:
                return
            lost = request.size
            if request.evicted_at is not None:
                lost = min(lost, self._allocated - request.evicted_at)
            self._seconds_left -= lost * self._pace.prefill_token / 1e3
            self.prefilled += lost
            self._allocated += lost
            self._cached += request.size
            self._running[self._waiting.popleft()] = end = self._steps + request.wanted - request.made
            heapq.heappush(self._ends, (end, next(self._order), request))

    def _evict_latest(self) -> None:
        request, end = self._running.popitem()
        request.made, request.evicted_at = request.wanted - (end - self._steps), self._allocated
        self._cached -= request.size
        self._waiting.appendleft(request)

    def _decode(self) -> list[Request]:
        """Until a request ends, the cache is full or the time is up. Each step is a little slower than the last."""
        while self._running.get(self._ends[0][2]) != self._ends[0][0]:
            heapq.heappop(self._ends)
        pace, batch = self._pace, len(self._running)
        first = (pace.step + pace.sequence * batch + pace.million_cached * self._cached / 1e6) / 1e3
        growth = pace.million_cached * batch / 1e9
        in_time = math.ceil((math.sqrt(first**2 + 2 * growth * self._seconds_left) - first) / growth)
        steps = min(self._ends[0][0] - self._steps, (self._capacity - self._cached) // batch, max(in_time, 1))
        self._seconds_left -= steps * first + growth * steps**2 / 2
        self._steps += steps
        self._cached += steps * batch
        self._allocated += steps * batch
        self.generated += steps * batch
        ended = []
        while self._ends and self._ends[0][0] <= self._steps:
            end, _, request = heapq.heappop(self._ends)
            if self._running.get(request) == end:
                del self._running[request]
                request.made = request.wanted
                self._cached -= request.size
                ended.append(request)
        return ended

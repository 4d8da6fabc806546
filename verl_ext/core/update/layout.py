"""Where each row goes in an update."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    """An update is a grid of cells, one for each rank in each mini-batch. All cells hold equally many rows."""

    mini_batches: int
    ranks: int
    row_multiple: int = 1
    """What a cell's size must divide by, such as the micro-batch size."""
    packs: bool = False
    """Whether micro-batches are filled by tokens, so that a row of padding costs next to nothing."""

    @property
    def cells(self) -> int:
        return self.mini_batches * self.ranks

    def cell_size(self, rows: int) -> int:
        """The smallest that holds ``rows``. Never 0: the optimizer steps even when there is nothing to learn."""
        return max(1, math.ceil(rows / (self.cells * self.row_multiple))) * self.row_multiple

    def cell_of(self, turn: int) -> int:
        """The cell dealt to at ``turn``. Turns 0 to t are even, within one, over cells, mini-batches and ranks."""
        rank = (turn + turn // math.lcm(self.mini_batches, self.ranks)) % self.ranks
        return rank * self.mini_batches + turn % self.mini_batches


def arrange(fresh: Mapping[str, int], replayed: Mapping[str, int], grid: Grid) -> list[str | None]:
    """Order rows, given as key -> cost, for a trainer that splits first by rank and then by mini-batch.

    ``None`` marks a place for padding. Replayed rows, and all rows together, are spread evenly in number; within
    that, the costliest row goes to the lightest cell, so that ranks finish together.
    """
    cells: list[list[str | None]] = [[] for _ in range(grid.cells)]
    loads = [0] * grid.cells
    dealt = 0
    for costs in (replayed, fresh):
        room = Counter(grid.cell_of(turn) for turn in range(dealt, dealt + len(costs)))
        dealt += len(costs)
        lightest = sorted((loads[cell], cell) for cell in room)
        for key in sorted(costs, key=costs.__getitem__, reverse=True):
            _, cell = heapq.heappop(lightest)
            cells[cell].append(key)
            loads[cell] += costs[key]
            room[cell] -= 1
            if room[cell]:
                heapq.heappush(lightest, (loads[cell], cell))
    size = grid.cell_size(dealt)
    return [key for rows in cells for key in rows + [None] * (size - len(rows))]


def balance(costs: Mapping[str, int], grid: Grid) -> list[str | None]:
    """Like ``arrange``, for the least wait, where every mini-batch has one denominator whatever it holds.

    A mini-batch lasts as long as its heaviest cell, so cells of like weight share one, and the heaviest come first.
    """
    cells: list[tuple[int, int, int, list[str | None]]] = [(0, 0, index, []) for index in range(grid.cells)]
    for key in sorted(costs, key=costs.__getitem__, reverse=True):
        count, load, index, rows = cells[0]
        rows.append(key)
        heapq.heapreplace(cells, (count + (not grid.packs), load + costs[key], index, rows))
    ordered = [rows for *_, rows in sorted(cells, reverse=True)]
    size = grid.cell_size(max(map(len, ordered)) * grid.cells)
    by_rank = (rows for rank in range(grid.ranks) for rows in ordered[rank :: grid.ranks])
    return [key for rows in by_rank for key in rows + [None] * (size - len(rows))]

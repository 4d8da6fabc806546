import math
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_ext.core.update.layout import Grid, arrange, balance

grids = st.builds(Grid, st.integers(1, 6), st.integers(1, 8), st.integers(1, 4), st.booleans())
costs = st.lists(st.integers(1, 4000), max_size=120)


def as_cells(places, grid):
    """rank x mini-batch x row, split as verl splits."""
    return np.array(places, dtype=object).reshape(grid.ranks, grid.mini_batches, -1)


@settings(max_examples=300)
@given(costs, costs, grids)
def test_each_row_has_one_place_and_the_spread_is_even(fresh_costs, replayed_costs, grid):
    fresh = {f"f{index}": cost for index, cost in enumerate(fresh_costs)}
    replayed = {f"r{index}": cost for index, cost in enumerate(replayed_costs)}
    places = arrange(fresh, replayed, grid)
    assert sorted(filter(None, places)) == sorted([*fresh, *replayed])
    cells = as_cells(places, grid)
    assert cells.shape[2] % grid.row_multiple == 0 < cells.shape[2]
    assert places.count(None) < grid.cells * grid.row_multiple or not any(places)
    for members in (replayed, fresh | replayed):
        counts = np.vectorize(members.__contains__)(cells).sum(-1)
        assert np.ptp(counts) <= 1 and np.ptp(counts.sum(0)) <= 1 and np.ptp(counts.sum(1)) <= 1


def test_ranks_get_nearly_equal_work():
    rng, grid = random.Random(0), Grid(mini_batches=4, ranks=8)
    fresh = {f"f{index}": int(rng.lognormvariate(8, 0.7)) for index in range(2048)}
    replayed = {f"r{index}": int(rng.lognormvariate(8, 0.7)) for index in range(500)}
    work = np.vectorize(lambda key: (fresh | replayed).get(key, 0))(as_cells(arrange(fresh, replayed, grid), grid))
    assert work.sum(-1).max() / work.sum(-1).mean() < 1.02


@settings(max_examples=200)
@given(costs, grids)
def test_balanced_rows_have_one_place_each_and_padding_comes_last(row_costs, grid):
    rows = {f"f{index}": cost for index, cost in enumerate(row_costs)}
    places = balance(rows, grid)
    assert sorted(filter(None, places)) == sorted(rows)
    is_real = as_cells(places, grid).astype(bool).astype(int)
    assert is_real.shape[2] % grid.row_multiple == 0 < is_real.shape[2] and (np.diff(is_real) <= 0).all()
    if not grid.packs:  # the cells that hold a row more share their mini-batches
        assert is_real.sum(-1).max(0).sum() == math.ceil(len(rows) / grid.ranks)


def test_few_rows_of_unlike_lengths_keep_the_ranks_busy():
    rng, grid, waits = random.Random(0), Grid(mini_batches=4, ranks=8, packs=True), []
    for _ in range(20):
        rows = {f"f{index}": int(rng.lognormvariate(8, 0.7)) for index in range(48)}
        layouts = (arrange(rows, {}, grid), balance(rows, grid))
        work = [np.vectorize(lambda key: rows.get(key, 0))(as_cells(each, grid)).sum(-1) for each in layouts]  # noqa: B023
        waits.append([each.max(0).sum() / each.mean(0).sum() for each in work])
    even_counts, balanced = np.mean(waits, axis=0)
    assert balanced < 1.3 < 1.6 < even_counts

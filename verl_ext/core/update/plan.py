"""Turns the selected and the replayed rollouts into an update."""

import math
from collections.abc import Callable, Mapping, Sequence

from verl_ext.core.records import Advantage, Denominator, Rollout, Selection, UpdatePlan
from verl_ext.core.update.layout import Grid, arrange, balance

ZERO_ADVANTAGE = 1e-8


def measure(selection: Selection, advantages: Mapping[str, Advantage], skip_zero_advantage: bool) -> list[Rollout]:
    """The rollouts of the update as it would be unthinned, now that advantages are known. Some have a weight of 0."""
    rollouts = []
    for episode, weight, may_have_signal in selection.picks:
        rows = [row for row in episode.rows if advantages[row.key].tokens]
        mean = sum(advantages[row.key].total for row in rows) / max(sum(advantages[row.key].tokens for row in rows), 1)
        advantage = mean if may_have_signal and ZERO_ADVANTAGE < mean < math.inf else 0.0
        if rows and (advantage or not skip_zero_advantage):
            keys, lengths = [row.key for row in rows], [row.length for row in rows]
            tokens = sum(row.tokens for row in rows)
            rollouts.append(Rollout(keys, lengths, advantage, episode.born, weight=weight, tokens=tokens))
    return rollouts


def lay_out(
    unthinned: Sequence[Rollout],
    replayed: Sequence[Rollout],
    selection: Selection,
    batch: Sequence[str | None],
    grid: Grid,
    workload: Callable[[int], int],
) -> UpdatePlan:
    """``batch`` is the trainer's own layout, which stays if no row is added or left out."""
    fresh = [each for each in unthinned if each.weight]
    costs = [
        {key: workload(length) for each in part for key, length in zip(each.keys, each.lengths, strict=True)}
        for part in (fresh, replayed)
    ]
    skipped = selection.batch_rows - len(costs[0])
    if not (replayed or skipped):
        return UpdatePlan(batch, {}, Denominator(len(batch) / grid.mini_batches), fresh, [], 0, is_stock=True)
    weights = {key: each.weight for each in (*fresh, *replayed) if each.weight != 1 for key in each.keys}
    if selection.whole:
        denominator = Denominator(*(max(each, 1) / grid.mini_batches for each in selection.whole))
    else:
        denominator = _denominator(unthinned, replayed, grid.mini_batches)
    places = balance(costs[0], grid) if selection.whole and not replayed else arrange(costs[0], costs[1], grid)
    return UpdatePlan(places, weights, denominator, fresh, replayed, skipped)


def _denominator(unthinned: Sequence[Rollout], replayed: Sequence[Rollout], mini_batches: int) -> Denominator:
    """It does not depend on which rollouts thinning drew, so the gradient's mean over draws is the unthinned one.

    The siblings of a replayed rollout are gone, so it counts as its weight times its own size.
    """
    counted = [(each, 1.0) for each in unthinned] + [(each, each.weight) for each in replayed]
    rows = max(sum(len(each.keys) * times for each, times in counted), 1) / mini_batches
    if all(each.weight == 1 for each, _ in counted):
        return Denominator(rows)
    return Denominator(rows, sum(each.tokens * times for each, times in counted) / mini_batches)

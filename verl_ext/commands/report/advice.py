"""Warnings, in plain words, about a run whose methods are not doing their job."""

import math
from collections.abc import Iterator

from verl_ext.core.prefix.buckets import Bucket
from verl_ext.io.logs import Metrics, series, weighted_mean

_FEW_GROUPS = 10


def warnings_for(run: Metrics) -> Iterator[str]:
    recent = dict(list(run.items())[-max(len(run) // 4, 1) :])
    clipped = weighted_mean(recent, "ext/replay/clip_fraction", "ext/replay/drawn")
    if clipped is not None and clipped > 0.5:
        yield (
            f"{clipped:.0%} of replayed tokens were clipped in the last quarter of the run, so most of them cost "
            "compute and gave no gradient. Lower ext.replay.tau_max, or widen the clip range."
        )
    for bucket in Bucket:
        key = f"ext/prefix/{bucket.value}"
        saturated = list(series(recent, f"{key}/saturated").values())
        if saturated and sum(saturated) > len(saturated) / 2:
            ratio, ema = (list(series(recent, f"{key}/{name}").values())[-1] for name in ("ratio", "ema"))
            yield (
                f"The controller of bucket {bucket.value} is saturated: its ratio is held at {ratio:.2f}, and the pass "
                f"rate is still {ema:.0%}. Widen ext.prefix.min_ratio and max_ratio, or switch that side off."
            )
    yield from _low_yield_warnings(run)


def _low_yield_warnings(run: Metrics) -> Iterator[str]:
    """For each bucket whose share of groups with signal is over two standard errors below that of fresh prompts."""
    if (fresh := _unprefixed_yield(run)) is None:
        return
    low = {}
    for bucket in Bucket:
        key = f"ext/prefix/{bucket.value}"
        groups = sum(series(run, f"{key}/groups").values())
        empty = weighted_mean(run, f"{key}/no_signal_share", f"{key}/groups")
        if groups >= _FEW_GROUPS and empty is not None:
            error = math.sqrt(max(fresh * (1 - fresh), 0) / groups)
            if 1 - empty < fresh - 2 * error:
                low[bucket] = 1 - empty
    good_sides = {"hard", "easy"} - {"hard" if bucket.is_hard else "easy" for bucket in low}
    remedy = f"ext.prefix.sides={good_sides.pop()}" if good_sides else "ext.prefix.enable=false"
    for bucket, share in low.items():
        yield (
            f"Bucket {bucket.value} yields less than fresh prompts: {share:.0%} of its groups had signal, "
            f"against {fresh:.0%}. Consider {remedy}."
        )


def _unprefixed_yield(run: Metrics) -> float | None:
    """The share of unprefixed groups with signal."""
    groups, valid = (sum(series(run, f"ext/groups/{name}").values()) for name in ("complete", "valid"))
    for bucket in Bucket:
        key = f"ext/prefix/{bucket.value}"
        count = sum(series(run, f"{key}/groups").values())
        groups -= count
        valid -= count * (1 - (weighted_mean(run, f"{key}/no_signal_share", f"{key}/groups") or 0))
    return valid / groups if groups > 0 else None

"""Warnings, in plain words, about gaps in a log, and about a run whose methods are not doing their job."""

import math
from collections.abc import Iterator

from verl_ext.commands.report import curves
from verl_ext.core.prefix.buckets import Bucket
from verl_ext.io.logs import Metrics, resumed_at, series, weighted_mean

_FEW_GROUPS = 10


def warnings(study: curves.Study) -> Iterator[str]:
    for name, runs in study.arms.items():
        for index, run in enumerate(runs, start=1):
            for text in (*warnings_for(run), *_gaps(run, study.benchmarks)):
                yield f"{name}{f', run {index}' if len(runs) > 1 else ''}: {text}"
    if not study.benchmarks:
        yield "The runs share no validation benchmark, so accuracy is not compared. Set trainer.test_freq."


def _gaps(run: Metrics, shared: list[str]) -> Iterator[str]:
    if shared and (others := curves.benchmarks_of(run).difference(shared)):
        yield f"Not every run has {', '.join(sorted(others))}, so the scores leave that out."
    if shared and all(curves.length(values, shared) is None for values in run.values()):
        yield "Its log has no validation lengths or crashes, so it has no AES. Any choice of +ext= logs them."
    if first := resumed_at(run):
        yield f"Its log starts at step {first} of a resumed run. Add the run's earlier logs."
    steps = range(first or 1, max(run) + 1)
    if missing := [step for step in steps if "timing_s/step" not in run.get(step, ())]:
        yield f"{len(missing)} of its {len(steps)} steps have no timing, from step {missing[0]} on."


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
    groups, valid = (sum(series(run, f"ext/groups/{name}").values()) for name in ("complete", "valid"))
    yields = {}
    for bucket in Bucket:
        key = f"ext/prefix/{bucket.value}"
        count = sum(series(run, f"{key}/groups").values())
        share = 1 - (weighted_mean(run, f"{key}/no_signal_share", f"{key}/groups") or 0)
        groups, valid = groups - count, valid - count * share
        if count >= _FEW_GROUPS:
            yields[bucket] = share, count
    fresh = valid / groups if groups > 0 else 0
    deviation = math.sqrt(max(fresh * (1 - fresh), 0))
    low = {bucket: share for bucket, (share, count) in yields.items() if share < fresh - 2 * deviation / count**0.5}
    good_sides = {"hard", "easy"} - {"hard" if bucket.is_hard else "easy" for bucket in low}
    remedy = f"ext.prefix.sides={good_sides.pop()}" if good_sides else "ext.prefix.enable=false"
    for bucket, share in low.items():
        yield (
            f"Bucket {bucket.value} yields less than fresh prompts: {share:.0%} of its groups had signal, "
            f"against {fresh:.0%}. Consider {remedy}."
        )

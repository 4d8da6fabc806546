"""The demo's closing table and plot."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich import box
from rich.table import Table

from verl_ext.core.prefix.buckets import Bucket
from verl_ext.io.logs import Metrics, series

HELD_OUT = "val-core/running_sums/acc/mean@1"


def _running_mean(metrics: Metrics, name: str, weight: str) -> dict[int, float]:
    """At each step, the mean of ``name`` so far, weighted by ``weight``."""
    means, total, count = {}, 0.0, 0.0
    for step, value in series(metrics, name).items():
        total, count = total + value * metrics[step][weight], count + metrics[step][weight]
        means[step] = total / count
    return means


def _bucket_mean(metrics: Metrics, bucket: Bucket, name: str) -> dict[int, float]:
    return _running_mean(metrics, f"ext/prefix/{bucket.value}/{name}", f"ext/prefix/{bucket.value}/groups")


def table(metrics: Metrics) -> Table:
    def last(values: dict[int, float]) -> float:
        return values[max(values)]

    result = Table(show_header=False, box=box.SIMPLE)
    held_out = series(metrics, HELD_OUT)
    result.add_row("Held-out pass rate", f"{held_out[0]:.1%} -> {last(held_out):.1%} in {max(held_out)} steps")
    for bucket in Bucket:
        text = "no groups"
        if rates := _bucket_mean(metrics, bucket, "pass_rate"):
            groups = sum(series(metrics, f"ext/prefix/{bucket.value}/groups").values())
            empty = last(_bucket_mean(metrics, bucket, "no_signal_share"))
            text = f"{last(rates):.0%} pass rate; {round(empty * groups)} of {groups} groups without signal"
        result.add_row(f"Bucket {bucket.value}", text)
    result.add_row("Replay pool", f"{last(series(metrics, 'ext/replay/pool_rows'))} rows")
    if ages := _running_mean(metrics, "ext/replay/age_mean", "ext/replay/drawn"):
        drawn = sum(series(metrics, "ext/replay/drawn").values())
        result.add_row("Replayed", f"{drawn} rows, {last(ages):.1f} steps old on average")
    return result


def plot(metrics: Metrics, path: Path) -> None:
    panels = {
        "Pass rate": {
            "held-out": series(metrics, HELD_OUT),
            "training, unprefixed": series(metrics, "ext/groups/unprefixed_pass_rate"),
        },
        "Pass rate of prefixed groups, mean so far": {
            bucket.value: _bucket_mean(metrics, bucket, "pass_rate") for bucket in Bucket
        },
        "Replay pool, rows": {
            "stored": series(metrics, "ext/replay/pool_rows"),
            "drawn": series(metrics, "ext/replay/drawn"),
        },
        "Age of replayed rows, steps": {
            "mean": series(metrics, "ext/replay/age_mean"),
            "oldest": series(metrics, "ext/replay/age_max"),
        },
    }
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
        for label, values in lines.items():
            axes.plot(list(values), list(values.values()), marker=".", label=label)
        axes.set(title=title, ylim=(0, None))
        if title.startswith("Pass rate"):
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, ncols=2)
    figure.supxlabel("training step", fontsize="medium")
    figure.savefig(path, dpi=100)

"""The report's figures, as PNG bytes."""

import io
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter, StrMethodFormatter

from verl_ext.commands.report import spending
from verl_ext.commands.report.curves import Arms, are_accuracies, curve, shared_benchmarks, smooth
from verl_ext.core.prefix.buckets import Bucket
from verl_ext.io.logs import Metrics, series

Lines = Mapping[str, Sequence[Mapping[int, float]]]
"""label -> one curve for each seed"""
COST = "Where the time went"
_PASSES = "ext/groups/passes/"
_MAX_POINTS = 100
_SHADES = ("#27435f", "#e0b04c", "#5fa8a0", "#c3c9d1")  # none is an arm's colour


def figures(arms: Arms, target: float | None) -> Iterator[tuple[str, str, bytes]]:
    """(section, title, image), leaving out those that the logs have no data for."""

    def by_arm(name: str) -> Lines:
        return {arm: [series(run, name) for run in runs] for arm, runs in arms.items()}

    benchmarks = shared_benchmarks(arms)
    accuracy = {arm: [curve(run, benchmarks) for run in runs] for arm, runs in arms.items()}
    percent = are_accuracies(arms, benchmarks)
    yield from _against_time(arms, benchmarks, target, percent)
    phases = {name: spending.phase(name) for name in (*spending.PHASES, "other")}
    yield from _bars("Seconds a step", arms, phases, stacked=True)
    yield from _bars("Tokens a step", arms, {kind: spending.tokens(kind) for kind in spending.TOKENS}, stacked=False)
    yield from _lines("Learning", "Validation score, mean of benchmarks", accuracy, percent=percent)
    yield from _lines("Learning", "Training score", by_arm("critic/score/mean"))
    yield from _lines("Learning", "Valid groups in a step", by_arm("ext/groups/valid"))
    yield from _histogram(arms)
    yield from _lines("Replay", "Mean age of replayed rows, in steps", by_arm("ext/replay/age_mean"))
    yield from _lines("Replay", "Replayed tokens that were clipped", by_arm("ext/replay/clip_fraction"), percent=True)
    for arm, runs in arms.items():
        for name, title in (("pass_rate", "Pass rate"), ("ratio", "Prefix ratio"), ("no_signal_share", "No signal")):
            lines = {each.value: [series(run, f"ext/prefix/{each.value}/{name}") for run in runs] for each in Bucket}
            yield from _lines(f"Prefix buckets of {arm}", title, lines, percent=True)


def _against_time(
    arms: Arms, benchmarks: Sequence[str], target: float | None, percent: bool
) -> Iterator[tuple[str, str, bytes]]:
    timed = []
    for colour, (arm, runs) in enumerate(arms.items()):
        for run in runs:
            points = curve(run, benchmarks)
            if points and (totals := spending.running_total(run, spending.seconds, max(points))) is not None:
                timed.append((arm, f"C{colour}", totals[list(points)], points))
    if not timed:
        return
    longest = max(times[-1] for _, _, times, _ in timed)
    unit, size = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
    axes, handles = _axes(), {}
    for arm, shade, times, points in timed:
        axes.plot(times / size, list(points.values()), ".", color=shade, markersize=3, alpha=0.4)
        (handles[arm],) = axes.plot(times / size, list(smooth(points).values()), color=shade, linewidth=1.2)
    if target is not None:
        axes.axhline(target, color="grey", linestyle=":")
    axes.set_xlabel(f"{unit} of training")
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    title = "Score against wall time, for each seed"
    yield COST, title, _render(axes, list(handles.values()), list(handles))


def _bars(
    title: str, arms: Arms, measures: Mapping[str, spending.Measure], stacked: bool
) -> Iterator[tuple[str, str, bytes]]:
    def mean(runs: Sequence[Metrics], measure: spending.Measure) -> float:
        return float(np.mean([each for run in runs if (each := spending.per_step(run, measure)) is not None] or [0]))

    values = np.array([[mean(runs, measure) for runs in arms.values()] for measure in measures.values()])
    if not values.any():
        return
    axes, places, height = _axes(), np.arange(len(arms)), 0.7 / len(measures)
    for index, (row, shade) in enumerate(zip(values, _SHADES, strict=False)):
        if stacked:
            axes.barh(places, row, 0.6, left=values[:index].sum(axis=0), color=shade)
        else:
            axes.barh(places - 0.35 + (index + 0.5) * height, row, height, color=shade)
    axes.set_yticks(places, map(_short, arms), parse_math=False)
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}") if stacked else EngFormatter(sep=""))
    axes.grid(False, axis="y")
    axes.set_axisbelow(True)
    yield COST, title, _render(axes, list(axes.containers), list(measures))


def _lines(section: str, title: str, lines: Lines, percent: bool = False) -> Iterator[tuple[str, str, bytes]]:
    if not any(any(curves) for curves in lines.values()):
        return
    axes, labels = _axes(), []
    for colour, (label, curves) in enumerate(lines.items()):
        if any(curves):
            steps, mean, low, high = _over_seeds(curves)
            axes.plot(steps, mean, color=f"C{colour}", marker=".", markersize=4)
            axes.fill_between(steps, low, high, color=f"C{colour}", alpha=0.15, linewidth=0)
            labels.append(label)
    axes.set_xlabel("step")
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    yield section, title, _render(axes, list(axes.lines), labels)


def _over_seeds(curves: Sequence[Mapping[int, float]]) -> np.ndarray:
    """Steps, and the mean, lowest and highest seed at each. A long run is averaged in bins."""
    width = math.ceil(max(map(len, curves)) / _MAX_POINTS)
    by_step = defaultdict(list)
    for values in curves:
        bins = defaultdict(list)
        for step, value in values.items():
            bins[step // width * width].append(value)
        for step, members in bins.items():
            by_step[step].append(np.mean(members))
    return np.array([(step, np.mean(each), min(each), max(each)) for step, each in sorted(by_step.items())]).T


def _pass_counts(runs: Sequence[Metrics]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for values in (values for run in runs for values in run.values()):
        counts.update({int(name[len(_PASSES) :]): int(n) for name, n in values.items() if name.startswith(_PASSES)})
    return counts


def _histogram(arms: Arms) -> Iterator[tuple[str, str, bytes]]:
    counts = {arm: (colour, found) for colour, (arm, runs) in enumerate(arms.items()) if +(found := _pass_counts(runs))}
    if not counts:
        return
    axes, width = _axes(), 0.8 / len(counts)
    for index, (colour, found) in enumerate(counts.values()):
        places = np.array(list(found)) - 0.4 + (index + 0.5) * width
        axes.bar(places, np.array(list(found.values())) / found.total(), width, color=f"C{colour}")
    axes.set_xlabel("passes in the group")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    yield "Learning", "Groups by their number of passes", _render(axes, list(axes.containers), list(counts))


def _axes() -> Axes:
    axes = Figure(figsize=(4.2, 2.9), layout="constrained").subplots()
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _short(label: str) -> str:
    return label if len(label) <= 24 else f"…{label[-23:]}"


def _render(axes: Axes, handles: list, labels: list[str]) -> bytes:
    image = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):  # a run's name is not a formula
        labels = [f" {_short(label)}" for label in labels]
        axes.figure.legend(
            handles,
            labels,
            loc="outside upper center",
            frameon=False,
            ncols=3 if max(map(len, labels)) < 11 and len(labels) == 3 else 2,
            fontsize="small",
        )
        axes.figure.savefig(image, format="png", dpi=130)  # type: ignore[union-attr]
    return image.getvalue()

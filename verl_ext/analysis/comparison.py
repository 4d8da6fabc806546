"""Compares runs with a baseline: the table of ``verl-ext report``."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from verl_ext.analysis import curves, spending
from verl_ext.analysis.curves import Arms
from verl_ext.analysis.logs import Metrics, series
from verl_ext.analysis.scores import AesWeights, aes


@dataclass(frozen=True)
class Peak:
    """A run at its best validation."""

    by_benchmark: dict[str, float]
    mean: float
    length: float | None
    """Of the training rollouts in the five steps up to it. verl logs no length for validation."""


def peak(run: Metrics, benchmarks: Sequence[str]) -> Peak | None:
    if not (points := curves.curve(run, benchmarks)):
        return None
    step, lengths = curves.best_step(points), series(run, "response_length/mean")
    near = [length for each, length in lengths.items() if step - 5 < each <= max(step, 1)]
    return Peak(curves.scores(run[step]), points[step], statistics.fmean(near) if near else None)


def spread(values: Sequence[float | None], form: str) -> str:
    """Six digits are kept, so that a log of 32-bit floats rounds as the others do."""
    known = [float(f"{value:.6g}") for value in values if value is not None]
    if not known:
        return "n/a"
    mean, unit = statistics.fmean(known), ""
    if mean >= 1e6:
        known, mean, form, unit = [value / 1e6 for value in known], mean / 1e6, ",.2f", "M"
    return f"{mean:{form}}{unit}" + (f" ± {statistics.stdev(known):{form}}{unit}" if len(known) > 1 else "")


def target_of(arms: Arms, baseline: str, given: float | None) -> float | None:
    benchmarks = curves.shared_benchmarks(arms)
    found = [curves.curve(run, benchmarks) for run in arms[baseline]]
    return given if given is not None or not all(found) else curves.target_of(found)


def show_score(score: float, is_accuracy: bool) -> str:
    return f"{score:.1%}" if is_accuracy else f"{score:.4g}"


def table(arms: Arms, baseline: str, weights: AesWeights, target: float | None = None) -> list[list[str]]:
    """One column for each arm, and the names first."""
    rows = [["", *arms], ["Seeds", *(str(len(runs)) for runs in arms.values())]]
    rows.append(["Steps logged", *(spread([max(run) for run in runs], ".0f") for runs in arms.values())])
    if curves.shared_benchmarks(arms) and (target := target_of(arms, baseline, target)) is not None:
        rows += [*_score_rows(arms, baseline, weights), *_cost_rows(arms, target)]
    return rows + list(_spending_rows(arms))


def _score_rows(arms: Arms, baseline: str, weights: AesWeights) -> Iterator[list[str]]:
    benchmarks = curves.shared_benchmarks(arms)
    peaks = {name: [each for run in runs if (each := peak(run, benchmarks))] for name, runs in arms.items()}

    def row(label: str, about: Sequence[str], scores: Sequence[Sequence[float]]) -> list[str]:
        if curves.are_accuracies(arms, about):
            return [f"{label}, %", *(spread([100 * score for score in each], ".1f") for each in scores)]
        return [label, *(spread(each, ".4g") for each in scores)]

    for name in benchmarks:
        yield row(name, [name], [[each.by_benchmark[name] for each in found] for found in peaks.values()])
    yield row("Mean", benchmarks, [[each.mean for each in found] for found in peaks.values()])
    yield ["Response tokens", *(spread([each.length for each in found], ",.1f") for found in peaks.values())]
    if curves.are_accuracies(arms, benchmarks):
        accuracy = statistics.fmean([each.mean for each in peaks[baseline]] or [0])
        length = statistics.fmean([each.length for each in peaks[baseline] if each.length] or [0])

        def score(each: Peak) -> float | None:
            is_defined = accuracy and length
            return aes(each.mean, each.length, accuracy, length, weights) if each.length and is_defined else None

        yield ["AES", *(spread([score(each) for each in found], ".3f") for found in peaks.values())]


def _cost_rows(arms: Arms, target: float) -> Iterator[list[str]]:
    benchmarks = curves.shared_benchmarks(arms)

    def arrivals(runs: Sequence[Metrics]) -> Iterator[tuple[Metrics, float]]:
        for run in runs:
            if (points := curves.curve(run, benchmarks)) and (found := curves.crossing(points, target)):
                yield run, found.step

    reached = [list(arrivals(runs)) for runs in arms.values()]
    counts = (f"{len(found)} of {len(runs)}" for found, runs in zip(reached, arms.values(), strict=True))
    yield [f"Seeds that reach {show_score(target, curves.are_accuracies(arms, benchmarks))}", *counts]
    yield ["  after steps", *(spread([step for _, step in found], ".1f") for found in reached)]
    for label, measure in (("tokens", spending.tokens("generated")), ("seconds", spending.seconds)):
        totals = ([spending.total_until(run, measure, step) for run, step in found] for found in reached)
        yield [f"  after {label}", *(spread(each, ",.0f") for each in totals)]


def _spending_rows(arms: Arms) -> Iterator[list[str]]:
    measures: list[tuple[str, spending.Measure, str]] = [("Seconds a step", spending.seconds, ",.1f")]
    measures += [(f"  {name}", spending.phase(name), ",.1f") for name in (*spending.PHASES, "other")]
    measures += [(f"Tokens {kind} a step", spending.tokens(kind), ",.0f") for kind in spending.TOKENS]
    for label, measure, form in measures:
        cells = [spread([spending.per_step(run, measure) for run in runs], form) for runs in arms.values()]
        if set(cells) != {"n/a"}:
            yield [label, *cells]

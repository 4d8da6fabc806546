"""Compares runs with a baseline: the table of ``verl-ext report``."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from verl_ext.commands.report import curves, spending
from verl_ext.commands.report.curves import Arms, show_score
from verl_ext.commands.report.scores import AesWeights, aes
from verl_ext.core.scores import scores
from verl_ext.io.logs import Metrics, resumed_at


@dataclass(frozen=True)
class Validation:
    by_benchmark: dict[str, float]
    mean: float
    length: float | None
    crashed: float | None


def _validations(runs: Sequence[Metrics], benchmarks: Sequence[str]) -> tuple[list[Validation], list[Validation]]:
    """The best of each run, and the last of each that did not stop short."""

    def at(run: Metrics, points: curves.Curve, step: int) -> Validation:
        values = run[step]
        extras = curves.length(values, benchmarks), curves.crashes(values, benchmarks)
        return Validation(scores(values), points[step], *extras)

    found = [curves.curve(run, benchmarks) for run in runs]
    pairs = [(run, points) for run, points in zip(runs, found, strict=True) if points]
    best = [at(run, points, curves.best_step(points)) for run, points in pairs]
    return best, [at(run, points, max(points)) for run, points in pairs if not curves.is_short(points, found)]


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
    return given if given is not None or not any(found) else curves.target_of(found)


def table(arms: Arms, baseline: str, weights: AesWeights, target: float | None = None) -> list[list[str]]:
    """One column for each arm, and the names first."""
    rows = [["", *arms], ["Seeds", *(str(len(runs)) for runs in arms.values())]]
    steps = ([max(run) + 1 - (resumed_at(run) or 1) for run in runs] for runs in arms.values())
    rows.append(["Steps logged", *(spread(each, ".0f") for each in steps)])
    if curves.shared_benchmarks(arms) and (target := target_of(arms, baseline, target)) is not None:
        rows += [*_score_rows(arms, baseline, weights), *_cost_rows(arms, target)]
    return rows + list(_spending_rows(arms))


def _score_rows(arms: Arms, baseline: str, weights: AesWeights) -> Iterator[list[str]]:
    benchmarks = curves.shared_benchmarks(arms)
    peaks, lasts = {}, {}
    for name, runs in arms.items():
        peaks[name], lasts[name] = _validations(runs, benchmarks)

    def row(label: str, about: Sequence[str], values: Sequence[Sequence[float]]) -> list[str]:
        if curves.are_accuracies(arms, about):
            return [f"{label}, %", *(spread([100 * score for score in each], ".1f") for each in values)]
        return [label, *(spread(each, ".4g") for each in values)]

    for name in benchmarks:
        yield row(name, [name], [[each.by_benchmark[name] for each in found] for found in peaks.values()])
    yield row("Mean", benchmarks, [[each.mean for each in found] for found in peaks.values()])
    yield ["Crashed episodes", *(spread([each.crashed for each in found], ",.0f") for found in peaks.values())]
    yield ["Response tokens", *(spread([each.length for each in found], ",.1f") for found in peaks.values())]
    if curves.are_accuracies(arms, benchmarks):
        accuracy = statistics.fmean([each.mean for each in peaks[baseline]] or [0])
        length = statistics.fmean([each.length for each in peaks[baseline] if each.length] or [0])

        def score(each: Validation) -> float | None:
            is_defined = accuracy and length
            return aes(each.mean, each.length, accuracy, length, weights) if each.length and is_defined else None

        yield ["AES", *(spread([score(each) for each in found], ".3f") for found in peaks.values())]
    yield row("Last mean", benchmarks, [[each.mean for each in found] for found in lasts.values()])
    yield ["Last crashed episodes", *(spread([each.crashed for each in found], ",.0f") for found in lasts.values())]


def _cost_rows(arms: Arms, target: float) -> Iterator[list[str]]:
    benchmarks = curves.shared_benchmarks(arms)

    def arrivals(runs: Sequence[Metrics]) -> Iterator[tuple[Metrics, curves.Crossing]]:
        for run in runs:
            if found := curves.crossing(curves.curve(run, benchmarks), target):
                yield run, found

    reached = [list(arrivals(runs)) for runs in arms.values()]
    counts = (f"{len(found)} of {len(runs)}" for found, runs in zip(reached, arms.values(), strict=True))
    yield [f"Seeds that reach {show_score(target, curves.are_accuracies(arms, benchmarks))}", *counts]

    def after(found: Sequence[tuple[Metrics, curves.Crossing]], measure: spending.Measure | None) -> str:
        if any(crossing.step and not crossing.gap for _, crossing in found):
            return "unknown"
        if measure is None:
            return spread([crossing.step for _, crossing in found], ".1f")
        return spread([spending.total_until(run, measure, crossing.step) for run, crossing in found], ",.0f")

    for label, measure in (("steps", None), ("tokens", spending.tokens("generated")), ("seconds", spending.seconds)):
        yield [f"  after {label}", *(after(found, measure) for found in reached)]


def _spending_rows(arms: Arms) -> Iterator[list[str]]:
    measures: list[tuple[str, spending.Measure, str]] = [("Seconds a step", spending.seconds, ",.1f")]
    measures += [(f"  {name}", spending.phase(name), ",.1f") for name in (*spending.PHASES, "other")]
    measures += [(f"Tokens {kind} a step", spending.tokens(kind), ",.0f") for kind in spending.TOKENS]
    for label, measure, form in measures:
        cells = [spread([spending.per_step(run, measure) for run in runs], form) for runs in arms.values()]
        if set(cells) != {"n/a"}:
            yield [label, *cells]

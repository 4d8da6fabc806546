"""Compares runs with a baseline: the numbers of ``verl-ext report``."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from verl_ext.analysis.logs import Metrics, read_metrics, series
from verl_ext.analysis.scores import AesWeights, aes
from verl_ext.errors import ExtError

_ACCURACY = re.compile(r"val-core/(.+)/(?:acc|reward)/mean@\d+")
_SEED = re.compile(r"[-_.]?seed[-_=]?\d+", re.IGNORECASE)

Arms = dict[str, list[Metrics]]
"""name -> one run for each seed"""


def load_arms(arguments: Sequence[str]) -> Arms:
    """Each argument is PATH or NAME=PATH. Runs of one name, or whose names differ only in "seed3", are one arm."""
    arms = defaultdict(list)
    seen: dict[str, str] = {}
    for argument in arguments:
        name, _, location = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        path = Path(location or argument)
        if not (metrics := read_metrics(path)):
            raise ExtError(f"{path} holds no logged steps.")
        if not name:
            label = path.resolve().name.removesuffix(".jsonl")
            label = (
                f"{path.resolve().parent.name}/{label}"
                if label in ("metrics", "log") or _SEED.fullmatch(label)
                else label
            )
            if seen.setdefault(label, argument) != argument:
                raise ExtError(f"{seen[label]} and {argument} would both be called {label}. Name them, as NAME=PATH.")
            name = _SEED.sub("", label).removesuffix("/metrics").strip("/")
        arms[name].append(metrics)
    return dict(arms)


def accuracies(values: Mapping[str, float]) -> dict[str, float]:
    return {match[1]: value for name, value in values.items() if (match := _ACCURACY.fullmatch(name))}


def shared_benchmarks(arms: Arms) -> list[str]:
    """Those that every run has, so that all means are over the same."""
    found = [{name for values in run.values() for name in accuracies(values)} for runs in arms.values() for run in runs]
    return sorted(set.intersection(*found))


def curve(run: Metrics, benchmarks: Sequence[str]) -> dict[int, float]:
    """Mean accuracy at each validation."""
    scores = {step: accuracies(values) for step, values in run.items()}
    complete = {step: found for step, found in scores.items() if benchmarks and found.keys() >= set(benchmarks)}
    return {step: statistics.fmean(found[name] for name in benchmarks) for step, found in complete.items()}


def _generated_tokens(values: Mapping[str, float]) -> float:
    """Response tokens of the trained batch, less the replayed ones, so that all runs are counted alike."""
    response, prompt = values.get("response_length/mean", 0), values.get("prompt_length/mean", 0)
    tokens = values.get("perf/total_num_tokens", 0) * response / (prompt + response or 1)
    replayed = values.get("ext/prefix/tokens_replayed", 0)
    return tokens * (1 - replayed / (replayed + values.get("ext/prefix/tokens_generated", 0) or 1))


@dataclass(frozen=True)
class Cost:
    steps: int
    tokens: float | None
    seconds: float | None
    """Both are None if the log lacks some of the steps."""


def cost_to_reach(run: Metrics, benchmarks: Sequence[str], target: float) -> Cost | None:
    step = next((step for step, score in curve(run, benchmarks).items() if score >= target - 1e-9), None)
    if step is None:
        return None
    before = [run.get(each, {}) for each in range(1, step + 1)]
    if not all("timing_s/step" in values for values in before):
        return Cost(step, None, None)
    return Cost(step, sum(map(_generated_tokens, before)), sum(values["timing_s/step"] for values in before))


@dataclass(frozen=True)
class Peak:
    """A run at its best validation."""

    by_benchmark: dict[str, float]
    mean: float
    length: float | None
    """Of the training rollouts in the five steps up to it. verl logs no length for validation."""


def peak(run: Metrics, benchmarks: Sequence[str]) -> Peak | None:
    if not (scores := curve(run, benchmarks)):
        return None
    step, lengths = max(scores, key=scores.__getitem__), series(run, "response_length/mean")
    near = [length for each, length in lengths.items() if step - 5 < each <= max(step, 1)]
    return Peak(accuracies(run[step]), scores[step], statistics.fmean(near) if near else None)


def spread(values: Sequence[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "n/a"
    return format(statistics.fmean(known), form) + (f" ± {statistics.stdev(known):{form}}" if len(known) > 1 else "")


def table(arms: Arms, baseline: str, weights: AesWeights) -> list[list[str]]:
    """One column for each arm, and the names first."""
    benchmarks = shared_benchmarks(arms)
    peaks = {name: [each for run in runs if (each := peak(run, benchmarks))] for name, runs in arms.items()}
    rows = [["", *arms], ["Seeds", *(str(len(runs)) for runs in arms.values())]]
    rows.append(["Steps logged", *(spread([max(run) for run in runs], ".0f") for runs in arms.values())])
    if not peaks[baseline]:
        return rows
    for benchmark in benchmarks:
        cells = (spread([100 * each.by_benchmark[benchmark] for each in peaks[name]], ".1f") for name in arms)
        rows.append([f"{benchmark}, %", *cells])
    rows.append(["Mean, %", *(spread([100 * each.mean for each in peaks[name]], ".1f") for name in arms)])
    rows.append(["Response tokens", *(spread([each.length for each in peaks[name]], ",.1f") for name in arms)])

    target = statistics.fmean(each.mean for each in peaks[baseline])
    base_length = statistics.fmean([each.length for each in peaks[baseline] if each.length] or [0])

    def score(each: Peak) -> float | None:
        return (
            aes(each.mean, each.length, target, base_length, weights)
            if each.length and target and base_length
            else None
        )

    rows.append(["AES", *(spread([score(each) for each in peaks[name]], ".3f") for name in arms)])
    costs = {
        name: [cost for run in runs if (cost := cost_to_reach(run, benchmarks, target))] for name, runs in arms.items()
    }
    rows.append([f"Seeds that reach {target:.1%}", *(f"{len(costs[name])} of {len(arms[name])}" for name in arms)])
    for field, label, form in (("steps", "steps", ".1f"), ("tokens", "tokens", ",.0f"), ("seconds", "seconds", ",.0f")):
        rows.append([f"  after {label}", *(spread([getattr(c, field) for c in costs[name]], form) for name in arms)])
    return rows

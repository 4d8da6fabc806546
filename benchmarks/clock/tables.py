"""The clock's tables, from the runs that a folder holds. A row is left out while one of its runs is missing."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

from clock import batches, results
from clock.arms import LADDER, TUNED_STOCK, arms
from clock.hardware import MODELS
from clock.mixes import MIXES
from clock.results import SCALE, Run, Summary

BEST_STOCK = "best_stock"
TARGETS = {("fast", "untuned"): 2.5, ("fast", BEST_STOCK): 1.25, ("auto", "stock"): 1.3}
Row = Callable[[], Sequence[str]]


class Measured:
    def __init__(self, folder: Path) -> None:
        self._folder, self.runs = folder, results.load(folder / "clock.jsonl")

    def _resolve(self, arm: str, mix: str) -> str:
        """The best stock verl is chosen on the 32B recipe, among the arms that have been run on ``chains``."""
        if arm != BEST_STOCK:
            return arm
        tried = [each for each in TUNED_STOCK if batches.needed(self._folder, each, mix)] or TUNED_STOCK
        return min(tried, key=lambda each: self.summary("32b", mix, each).seconds * self.needed(each, mix).mean())

    def summary(self, model: str, mix: str, arm: str, scale: int = SCALE) -> Summary:
        return results.summarise(self.runs[Run(model, mix, self._resolve(arm, mix), scale, "memory")])

    def needed(self, arm: str, mix: str) -> np.ndarray:
        if len(seeds := batches.needed(self._folder, self._resolve(arm, mix), mix)) < 2:
            raise KeyError(arm)
        return np.array(seeds)

    def quicker(self, model: str, arm: str, base: str) -> np.ndarray:
        """For each mix, how many times quicker a batch of prompts is."""
        seconds = [[self.summary(model, mix, each).seconds for mix in MIXES] for each in (base, arm)]
        return np.divide(*seconds)

    def sooner(self, model: str, arm: str, base: str) -> tuple[np.ndarray, float]:
        """The same for the time to the target, and the factor of the mean's 95% interval over the seeds."""
        theirs, ours = (np.array([self.needed(each, mix) for mix in MIXES]) for each in (base, arm))
        error = np.hypot(*(stats.sem(np.log(each).mean(0)) for each in (theirs, ours)))
        width = np.exp(stats.t.ppf(0.975, 2 * ours.shape[1] - 2) * error)
        return self.quicker(model, arm, base) * theirs.mean(1) / ours.mean(1), width


def _ratios(values: np.ndarray) -> list[str]:
    return [f"{each:.2f}" for each in (*values, stats.gmean(values))]


def _target(measured: Measured, model: str, arm: str, base: str) -> list[str]:
    (ratios, width), wanted = measured.sooner(model, arm, base), TARGETS.get((arm, base), "")
    mean, by_batch = stats.gmean(ratios), stats.gmean(measured.quicker(model, arm, base))
    interval = f"{mean / width:.2f}-{mean * width:.2f}"
    return [model, f"`{arm}` against `{base}`", *_ratios(ratios), interval, f"{by_batch:.2f}", str(wanted)]


def _share(measured: Measured, before: str, arm: str) -> list[str]:
    whole, ratios = stats.gmean(measured.quicker("32b", LADDER[-1], LADDER[0])), measured.quicker("32b", arm, before)
    return [f"`{arm}`", *_ratios(ratios), f"{np.log(stats.gmean(ratios)) / np.log(whole):.0%}"]


def _halved(measured: Measured, mix: str) -> list[str]:
    def ratio(arm: str, base: str, scale: int) -> float:
        return measured.summary("32b", mix, base, scale).seconds / measured.summary("32b", mix, arm, scale).seconds

    return [mix, *(f"{ratio(*pair, SCALE // 2) / ratio(*pair, SCALE) - 1:+.1%}" for pair in TARGETS)]


def _published(measured: Measured, model: str) -> list[str]:
    shares = [(each := measured.summary(model, mix, "untuned")).generation / each.seconds for mix in MIXES]
    return [model, *(f"{each:.0%}" for each in shares), *_ratios(measured.quicker(model, "untuned_async", "untuned"))]


def _run(measured: Measured, run: Run) -> list[str]:
    summary, lags = results.summarise(measured.runs[run]), results.lag_shares(measured.runs[run])
    seconds = (f"{each:.1f}" for each in (summary.seconds, *summary))
    return [*map(str, run), *seconds, f"{lags @ np.arange(len(lags)):.1f}"]


def _batches(measured: Measured, arm: str) -> list[str]:
    seeds = [measured.needed(arm, mix) for mix in MIXES]
    return [f"`{arm}`", *(f"{each.mean():.0f} ± {stats.sem(each):.0f}" for each in seeds)]


def _print(head: Sequence[str], rows: Iterable[Row]) -> None:
    lines = [head, ["---"] * len(head)]
    for row in rows:
        with contextlib.suppress(KeyError):
            lines.append(row())
    print("\n".join("| " + " | ".join(line) + " |" for line in lines), end="\n\n")


def show(folder: Path) -> None:
    measured, names = Measured(folder), list(arms("32b", "hard_16k"))
    pairs = [*TARGETS, (BEST_STOCK, "untuned"), ("auto", "untuned"), ("fast", "stock")]
    _print(
        ["Model", "Time to the target", *MIXES, "Mean", "Interval", "For a batch", "Aim"],
        (partial(_target, measured, model, *pair) for model in MODELS for pair in pairs),
    )
    _print(
        ["Change, for a batch on 32b", *MIXES, "Mean", "Share of the gain"],
        (partial(_share, measured, *pair) for pair in itertools.pairwise(LADDER)),
    )
    _print(
        ["With the scale halved, on 32b", *(f"`{arm}` against `{base}`" for arm, base in TARGETS)],
        (partial(_halved, measured, mix) for mix in MIXES),
    )
    _print(
        ["Untuned", *(f"Generation, {mix}" for mix in MIXES), *(f"Async's gain, {mix}" for mix in MIXES), "Mean"],
        (partial(_published, measured, model) for model in MODELS),
    )
    _print(["Batches to the target, with standard errors", *MIXES], (partial(_batches, measured, arm) for arm in names))
    _print(
        [*map(str.capitalize, Run._fields), "Seconds", *map(str.capitalize, Summary._fields), "Steps stale"],
        (partial(_run, measured, run) for run in sorted(measured.runs)),
    )

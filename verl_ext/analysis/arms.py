"""Sorts the runs that ``verl-ext report`` is given into arms, each with its seeds."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from verl_ext.analysis.curves import Arms
from verl_ext.analysis.logs import Metrics, Run, find_runs, series
from verl_ext.analysis.logs.runs import SEED
from verl_ext.analysis.spending import is_stock
from verl_ext.data.formats import uncompressed
from verl_ext.errors import ExtError

_SUFFIXES = (".jsonl", ".csv", ".out", ".log", ".txt")


def load_arms(arguments: Sequence[str], notes: list[str]) -> Arms:
    """Each argument is PATH or NAME=PATH. Runs of one name, or whose names differ only in "seed3", are one arm."""
    arms: Arms = defaultdict(list)
    seen: dict[str, str] = {}
    for argument in arguments:
        given, _, location = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        given, path = (given, Path(location).expanduser()) if location else ("", Path(argument))
        if not (runs := find_runs(path, notes)):
            raise ExtError(
                f"{path} holds no logged steps. Name a log of verl's file or console logger, a TensorBoard folder, or "
                "a run's folder or CSV export of Weights & Biases."
            )
        for run in sorted(runs, key=lambda run: not is_stock(run.metrics)):  # the first arm is the default baseline
            label = _label(run, path, is_alone=len(runs) == 1)
            if not given and seen.setdefault(label, argument) != argument:
                raise ExtError(f"{seen[label]} and {argument} would both be called {label}. Name them, as NAME=PATH.")
            name = given or SEED.sub("", label).strip("/").replace("//", "/") or label
            if any(_is_same(run.metrics, other) for other in arms[name]):
                notes.append(f"{run.parts[0]} repeats another run of {name}, so it does not count as a seed.")
            else:
                arms[name].append(run.metrics)
    return dict(arms)


def _label(run: Run, path: Path, is_alone: bool) -> str:
    if run.name and not (is_alone and path.is_dir() and run.parts[0].suffix != ".wandb"):
        return f"{path.resolve().name}/{run.name}" if SEED.fullmatch(run.name) else run.name
    path = path.resolve()
    label = uncompressed(path).stem if uncompressed(path).suffix in _SUFFIXES else path.name
    if label in ("metrics", "log") or "tfevents" in label:
        path, label = path.parent, path.parent.name
    return f"{path.parent.name}/{label}" if SEED.fullmatch(label) else label


def _is_same(run: Metrics, other: Metrics) -> bool:
    """One run in two logs has the same timings to seven digits, which two runs never have."""
    ours, theirs = (series(each, "timing_s/step") for each in (run, other))
    if len(set(ours.values())) < 2 or ours.keys() != theirs.keys():
        return False
    return bool(np.allclose(list(ours.values()), list(theirs.values()), rtol=1e-6, atol=0))

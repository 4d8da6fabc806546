"""Stores runs, so that a benchmark can be stopped and taken up again, and says what one run needed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from learning.protocol import Rules, Setting
from verl_ext.core.price import Tokens


class Point(NamedTuple):
    """One evaluation, with the tokens spent up to it."""

    step: float
    score: float
    generated: float
    scored: float
    trained: float

    @property
    def tokens(self) -> Tokens:
        return Tokens(*self[2:])


class Run(NamedTuple):
    task: str
    arm: str
    setting: Setting
    seed: int


class Outcome(NamedTuple):
    arrival: Point
    """Where the smoothed score first crossed the target; or the run's end, if it never did."""
    has_arrived: bool
    curve: Sequence[Point]
    """Not kept for tuning runs."""


def smoothed(curve: Sequence[Point], width: int) -> np.ndarray:
    """A row for each point that has its neighbours on both sides, and one for the start."""
    points = np.array(curve, float)
    if len(points) < width:
        return points[:1]
    middle = points[width // 2 : len(points) - width // 2].copy()
    middle[:, 1] = np.convolve(points[:, 1], np.ones(width) / width, "valid")
    return np.vstack([points[:1], middle]) if width > 1 else middle


def judge(curve: Sequence[Point], rules: Rules) -> Outcome:
    points = smoothed(curve, rules.smoothing)
    for late in np.flatnonzero(points[1:, 1] >= rules.target)[:1] + 1:
        low, high = points[late - 1], points[late]
        crossing = low + (high - low) * (rules.target - low[1]) / (high[1] - low[1])
        return Outcome(Point(*crossing.round(2).tolist()), True, curve)
    return Outcome(curve[-1], False, curve)


def save(folder: Path, run: Run, outcome: Outcome) -> None:
    line = {"arm": run.arm, **run.setting._asdict(), "seed": run.seed, **outcome._asdict()}
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"{run.task}.jsonl", "a") as file:
        print(json.dumps(line, separators=(",", ":")), file=file)


def load(folder: Path, task: str) -> dict[Run, Outcome]:
    path, outcomes = folder / f"{task}.jsonl", {}
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        run = Run(task, line["arm"], Setting(line["rate"], line["mini_batches"]), line["seed"])
        outcomes[run] = Outcome(Point(*line["arrival"]), line["has_arrived"], [Point(*each) for each in line["curve"]])
    return outcomes

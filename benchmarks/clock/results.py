"""Stores the clock's runs, and says how long a batch of prompts takes in each."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

SCALE = 128
"""The real tokens for each stored one, in the reported runs."""
BATCH = 128
"""The recipes' prompts in a step."""


class Step(NamedTuple):
    seconds: float
    generation: float
    scoring: float
    update: float
    """These four are simulated seconds."""
    driver: float
    """Real seconds of CPU, which the others leave out."""
    generated: int
    prefilled: int
    scored: int
    trained: int
    delivered: int
    """The tokens of the groups that left verl's queue in this step, for the batch or to be dropped."""
    groups: int
    with_signal: int
    too_old: int
    lags: list[int]
    """Of the groups with signal, the tokens that are 0, 1, 2 and more steps stale."""


class Run(NamedTuple):
    model: str
    mix: str
    arm: str
    scale: int
    storage: str


class Summary(NamedTuple):
    """Seconds for each ``BATCH`` prompts that are rolled out and not dropped as too old."""

    generation: float
    training: float
    rest: float
    driver: float

    @property
    def seconds(self) -> float:
        return sum(self)


def steady(steps: Sequence[Step]) -> Sequence[Step]:
    """Without the first third, in which the queue fills, if the run ever had work in flight between steps."""
    return steps[len(steps) // 3 :] if any(each.generated != each.delivered for each in steps) else steps


def summarise(steps: Sequence[Step]) -> Summary:
    """Generation is charged for the tokens that were delivered, so work in flight counts neither for nor against."""
    total = Step(*np.sum([each[:-1] for each in steady(steps)], axis=0), [])
    training, batches = total.scoring + total.update, (total.groups - total.too_old) / BATCH
    generation, rest = total.generation * total.delivered / total.generated, total.seconds - total.generation - training
    return Summary(*(float(each / batches) for each in (generation, training, rest, total.driver)))


def lag_shares(steps: Sequence[Step]) -> np.ndarray:
    tokens = np.zeros(max(len(each.lags) for each in steady(steps)))
    for each in steady(steps):
        tokens[: len(each.lags)] += each.lags
    return tokens / tokens.sum()


def save(path: Path, run: Run, overrides: Sequence[str], steps: Sequence[Step]) -> None:
    with open(path, "a") as file:
        print(json.dumps({**run._asdict(), "overrides": overrides, "steps": steps}, separators=(",", ":")), file=file)


def load(path: Path) -> dict[Run, list[Step]]:
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {Run(*(line[name] for name in Run._fields)): [Step(*each) for each in line["steps"]] for line in lines}

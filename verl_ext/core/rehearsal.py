"""Runs the step on made-up groups, to say what an update will hold."""

import itertools
from collections.abc import Iterator

from verl_ext.config import ExtConfig
from verl_ext.core.records import Advantage, Episode, Prompt, Request, Row, Setup
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, StoredRow
from verl_ext.core.update.layout import Grid


def rehearse(ext: ExtConfig, setup: Setup, grid: Grid, groups_with_signal: int) -> dict[str, float]:
    """The metrics of a step after the warm-up, once the draw has stopped growing.

    In a group with signal, half of the rollouts pass. Nothing is thinned, no prompt rests, and no prefix job is made.
    """
    plain = {"replay.warmup_steps": 0, "majority_ratio": None, "prompts.enable": False, "left_to_auto": ()}
    store = MemoryStore()
    step = TrainingStep(ext.with_values(plain), setup, store)
    prompts = (Prompt(str(number), {}, setup.group_size) for number in itertools.count())
    metrics: dict[str, float] = {}
    for number in itertools.count(1):
        step.begin(number)
        requests = step.plan_prompts(setup.batch_size, lambda: [next(prompts)])
        episodes = [
            episode
            for place, request in enumerate(requests)
            for episode in _roll(request, place < groups_with_signal, number, store)
        ]
        step.plan_update(step.select(step.observe(episodes)), [episode.key for episode in episodes], grid)
        before, metrics = metrics, step.finish().metrics
        if before.get("ext/rows/replayed") == metrics["ext/rows/replayed"]:
            break
    return metrics


def _roll(request: Request, has_signal: bool, born: int, store: MemoryStore) -> Iterator[Episode]:
    for session in range(request.size):
        row, passed = Row(f"{request.uid}_{session}", 1, 1), has_signal and session % 2 == 0
        store.rows[row.key] = StoredRow([0], Advantage(float(has_signal), 1))
        yield Episode(request.uid, [row], born, float(passed), passed)

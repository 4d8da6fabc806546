"""Plays dumped groups through the product's own step, to count what a choice would generate, score and train on."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from verl_ext.commands.scan.groups import DumpedGroup, Outcome
from verl_ext.config import ExtConfig
from verl_ext.core.prefix.transcript import Trace
from verl_ext.core.price import Tokens
from verl_ext.core.records import Advantage, Episode, Prompt, Request, Row, Setup
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, StoredRow
from verl_ext.core.update.layout import Grid

MOST_ROLLOUTS, MOST_PROMPTS_A_STEP = 8_000, 64
_FEWEST_PROMPTS, _FEWEST_STEPS, _SETTLING_STEPS = 128, 12, 2


class Usage(NamedTuple):
    """For each prompt of a batch."""

    tokens: Tokens
    signal: float
    """Of fresh groups: p(1 - p) for each generated token."""


class PromptSample:
    """All visits of a random part of the prompts, in the run's order, so that epochs stay as they were."""

    def __init__(self) -> None:
        self.groups: list[DumpedGroup] = []
        self._limit, self._rollouts, self._prompts = 1 << 128, 0, set[str]()

    def add(self, group: DumpedGroup) -> None:
        if int(group.key, 16) >= self._limit:
            return
        self.groups.append(group)
        self._prompts.add(group.key)
        self._rollouts += len(group.outcomes)
        if self._rollouts > MOST_ROLLOUTS:
            if len(self._prompts) > _FEWEST_PROMPTS:
                self._limit = self._limit * 3 // 4
                self.groups = [each for each in self.groups if int(each.key, 16) < self._limit]
            else:  # a small dataset, seen many times
                del self.groups[: len(self.groups) // 4]
            self._prompts = {each.key for each in self.groups}
            self._rollouts = sum(len(each.outcomes) for each in self.groups)


def play(groups: Sequence[DumpedGroup], ext: ExtConfig, batch_size: int, group_size: int) -> Usage:
    """The mean step, once jobs and the pool have begun to fill, for as many steps as the stock run took."""
    batch_size, store, rng = min(batch_size, MOST_PROMPTS_A_STEP), MemoryStore(), np.random.default_rng(0)
    step = TrainingStep(ext.with_values({"replay.warmup_steps": 0}), Setup(batch_size, group_size), store)
    prompts, usages = _prompts(groups), []
    # Chance decides much in a few steps, so short dumps are played several times over.
    rounds = math.ceil(_FEWEST_STEPS * batch_size / len(groups))
    for number in range(1, _SETTLING_STEPS + math.ceil(rounds * len(groups) / batch_size) + 1):
        step.begin(number)
        requests = step.plan_prompts(batch_size, lambda: [next(prompts)])
        episodes = [each for request in requests for each in _roll(request, number, store, rng)]
        keys, rolled = [episode.key for episode in episodes], step.observe(episodes)
        step.plan_update(step.select(rolled), keys, Grid(1, 1))
        report = step.finish()
        store.clear([key for key in keys if key not in report.pooled] + report.evicted)
        signal = sum(g.count.rate * (1 - g.count.rate) * each.generated for g in rolled for each in g.episodes)
        usages.append([*(report.metrics[f"ext/tokens/{kind}"] for kind in Tokens._fields), signal])
    *tokens, signal = (np.mean(usages[_SETTLING_STEPS:], axis=0) / batch_size).tolist()
    return Usage(Tokens(*tokens), signal)


def _prompts(groups: Sequence[DumpedGroup]) -> Iterator[Prompt]:
    """Each round has new prompts, or a prompt memory would learn the very outcomes that it is about to see."""
    for turn in itertools.count():
        for place, group in enumerate(groups):
            yield Prompt(f"{turn}-{place}", {"raw_prompt": f"{turn} {group.key}", "dumped": group}, len(group.outcomes))


def _roll(request: Request, born: int, store: MemoryStore, rng: np.random.Generator) -> Iterator[Episode]:
    assert request.prompt
    dumped, cut = request.prompt.row["dumped"], len(request.prefix.opening)
    outcomes = _after_prefix(dumped, request, rng) if cut else dumped.outcomes
    scores = [each.score for each in outcomes]
    mean, deviation = statistics.fmean(scores), float(np.std(scores)) + 1e-6
    for session, (score, passed, prompt, response) in enumerate(outcomes):
        live = max(response - cut, 1)
        row = Row(f"{request.uid}_{session}_0", prompt + cut + live, live)
        # The ids count down to the row's end, so the first one of a prefix tells how long its parent was.
        ids, advantage = range(row.length, 0, -1), abs(score - mean) / deviation
        store.rows[row.key] = StoredRow(ids, Advantage(advantage * live, live))
        trace = Trace([[prompt, row.length]], tokens_replayed=cut, tokens_generated=live)
        yield Episode(request.uid, [row], born, score, passed, trace)


def _after_prefix(dumped: DumpedGroup, request: Request, rng: np.random.Generator) -> list[Outcome]:
    """No dump shows this, so it is a model: a mistake is final, and as likely in one token as in another.

    After a share r of a sound trajectory, a prompt with a pass rate of p passes at p^(1 - r). A failure's prefix is
    still sound only if its mistake came later.
    """
    assert request.bucket
    opening, count = request.prefix.opening, dumped.count
    share, rate = len(opening) / opening[0], (count.passes + 0.5) / (count.size + 1)
    is_sound = request.bucket.is_hard or rng.random() < (rate**share - rate) / (1 - rate)
    chance = rate ** (1 - share) if is_sound else 0
    sides = [[each for each in dumped.outcomes if each.passed == side] for side in (False, True)]
    drawn = [sides[bool(rng.random() < chance)] for _ in dumped.outcomes]
    outcomes = [side[rng.integers(len(side))] for side in drawn]
    return [
        each._replace(response_tokens=len(opening) + round((1 - share) * each.response_tokens)) for each in outcomes
    ]

"""Plays ``harness.stream`` through the product's step, with its rows in memory."""

import itertools
import json
import math

from harness import stream
from verl_ext.choices import configure
from verl_ext.core.records import Advantage, Episode, Prompt, Row, Setup, Trace
from verl_ext.core.step import TrainingStep
from verl_ext.core.store import MemoryStore, StoredRow
from verl_ext.core.update.layout import Grid

GRID = Grid(stream.MINI_BATCHES, stream.RANKS)


def settings(case):
    """From text such as ``both replay.ratio=1``."""
    choice, *keys = case.split()
    return configure(choice, {key: json.loads(value) for key, value in (each.split("=") for each in keys)})


class Player:
    def __init__(self, case):
        self.ext, self.store = settings(case), MemoryStore()
        self.step = self.new_step()
        self._problems = itertools.count(1)

    def new_step(self):
        setup = Setup(stream.PROMPTS, stream.GROUP, workload=lambda length: 24576 * length + length**2)
        return TrainingStep(self.ext, setup, self.store)

    def _fetch(self):
        problem = next(self._problems)
        return [Prompt(f"p{problem}", {"problem": problem}, stream.GROUP)]

    def _roll(self, request, born):
        prefix = request.prefix
        outcomes = list(stream.roll(request.prompt.row["problem"], request.order, prefix.turns, prefix.opening))
        for outcome in outcomes:
            rows, advantage = [], abs(stream.advantage(outcome, outcomes))
            for output, (ids, mask) in enumerate(outcome.outputs):
                rows.append(Row(f"{request.order}_{outcome.session}_{output}", len(ids), sum(mask)))
                self.store.rows[rows[-1].key] = StoredRow(
                    ids, Advantage(advantage * sum(mask), sum(mask)), 8 * len(ids)
                )
            passed = bool(outcome.score) if math.isfinite(outcome.score) else None
            yield Episode(request.uid, rows, born, outcome.score, passed, Trace(**outcome.trace()))

    def play(self, number):
        """What the step decides."""
        step, cuts, episodes = self.step, [], []
        step.begin(number)
        for count, dropped in stream.rounds(number):
            for place, request in enumerate(step.plan_prompts(count, self._fetch)):
                cuts.append([request.prompt.row["problem"], request.prefix.turns, request.prefix.opening])
                members = list(self._roll(request, number))
                if place < count - dropped:
                    episodes += members
                else:
                    step.observe(members, are_dropped=True)
                    self.store.clear(row.key for episode in members for row in episode.rows)
        groups = step.observe(episodes)
        keys = places = [row.key for episode in episodes for row in episode.rows]
        weights, denominator = {}, len(keys) / stream.MINI_BATCHES
        if self.ext.changes_updates:
            batch = [row.key for episode in episodes if math.isfinite(episode.score) for row in episode.rows]
            self.plan = plan = step.plan_update(step.select(groups), batch, GRID)
            places, weights, denominator = plan.places, plan.weights, plan.denominator.rows
        report = step.finish()
        self.store.clear([key for key in keys if key not in report.pooled] + report.evicted)
        return {
            "cuts": cuts,
            "draws": sorted(key for key in places if key and key not in keys),
            "weights": {key.rpartition("_")[0]: weight for key, weight in weights.items()},
            "layouts": places,
            "denominators": denominator,
            "kept": sorted(self.store.rows),
            "metrics": stream.comparable(report.metrics),
        }

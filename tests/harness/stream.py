"""A fixed stream of graded groups, and a digest of what is decided about it. It imports nothing of the plugin's.

Prompts differ in difficulty, and a third of them are agents, some with an output for each turn. Now and then an episode
crashes, has no score or loses its prefix, and a filter drops a group, whose place is filled again.
"""

import hashlib
import itertools
import json
import math
import random
from typing import NamedTuple

STEPS, PROMPTS, GROUP, MINI_BATCHES, RANKS, QUESTION = 24, 16, 8, 2, 2, 3


class Outcome(NamedTuple):
    session: int
    turns: list
    replayed: int
    score: float
    outputs: list
    """For each row: its token ids, and the mask over its response."""

    def trace(self):
        ends = list(itertools.accumulate(map(len, self.turns), initial=QUESTION))
        return {
            "turns": [list(span) for span in itertools.pairwise(ends)],
            "observations": list(range(len(self.turns) - 1)),
            "tokens_replayed": self.replayed,
            "tokens_generated": ends[-1] - QUESTION - self.replayed,
        }


def rounds(step):
    """How many prompts are sent out at a time, and how many of them are dropped."""
    return [(PROMPTS, 2), (2, 0)] if step % 4 == 0 else [(PROMPTS, 0)]


def roll(problem, serial, saved_turns, opening):
    """The episodes of the ``serial``-th prompt that was sent out."""
    rng, difficulty = random.Random(serial), random.Random(-problem).choice([0, 0.1, 0.2, 0.5, 0.8, 0.9, 1])
    if saved_turns or opening:
        difficulty = rng.choice([0.2, 0.4, 0.9])
    for session in range(GROUP):
        fault = rng.random()
        turns = [] if 0.004 <= fault < 0.008 else [list(turn) for turn in saved_turns] or [list(opening)]
        replayed, turns = sum(map(len, turns)), turns if any(turns) else []
        new = [rng.choices(range(999), k=rng.randint(2, 20)) for _ in range(rng.randint(2, 6))]
        turns = turns + new if problem % 3 == 0 else [(turns or [[]])[0] + new[0]]
        ids = [problem] * QUESTION + [token for turn in turns for token in turn]
        mask = [0] * replayed + [1] * (len(ids) - QUESTION - replayed)
        outputs = [(ids, mask)]
        if problem % 9 == 0:
            ends = itertools.pairwise(itertools.accumulate(map(len, turns), initial=0))
            outputs = [(ids[: QUESTION + end], mask[start:end]) for start, end in ends]
        score = math.nan if 0.008 <= fault < 0.012 else float(rng.random() < difficulty)
        if fault >= 0.004:
            yield Outcome(session, turns, replayed, score, outputs)


def advantage(outcome, group):
    """GRPO's, on a grid of 1/64, so that sums over tokens are exact."""
    scores = [each.score for each in group if math.isfinite(each.score)]
    if not math.isfinite(outcome.score):
        return 0.0
    mean = sum(scores) / len(scores)
    deviation = math.sqrt(sum((score - mean) ** 2 for score in scores) / (len(scores) - 1))
    return round(64 * (outcome.score - mean) / (deviation + 1e-6)) / 64


def digests(decisions):
    """For each kind of decision, eight hex digits for each step."""

    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]

    return {kind: " ".join(digest(step[kind]) for step in decisions) for kind in decisions[0]}


def comparable(metrics):
    """All but the yields, whose definition has been corrected since the decisions were recorded, and newer ones."""
    names = [name for name in metrics if not name.startswith("ext/tokens/")]
    return {name: round(float(metrics[name]), 9) for name in names}

"""``+ext=auto``: measures where a step's time goes, and switches on what saves time there."""

import statistics
from collections import deque
from typing import Any, NamedTuple

from verl_ext.config import SWITCHES, ExtConfig
from verl_ext.core.economy.price import Tokens


class Rule(NamedTuple):
    name: str
    low: float
    high: float
    """It is on where generation's share of a stock step is at least ``low``, and under ``high``."""
    why: str


_ALWAYS, _NEVER = (-1, 2), (2, 2)
RULES = {
    "skip_zero_advantage": Rule("skipping", *_ALWAYS, "rows without an advantage teach nothing"),
    "skip_unused_passes": Rule("skipped_passes", *_ALWAYS, "rows that are left out need no log-probs"),
    "prompts.enable": Rule("prompt_memory", *_ALWAYS, "prompts without signal can rest"),
    "majority_ratio": Rule("thinning", -1, 0.5, "it pays only where training costs more than generation"),
    "replay.enable": Rule("replay", 0.8, 2, "it can pay only where generation takes 80% of a step or more"),
    "prefix.enable": Rule("prefixes", *_NEVER, "they saved no time in our benchmarks"),
}
UNMEASURED = 0.5
FIRST_STEPS, WINDOW_STEPS = 3, 8
"""The first choice rests on the median of so many steps, and a later one on that of so many."""
MARGIN, LEAST_STEPS_BETWEEN = 0.08, 20
"""A choice changes only when the share is this far past a limit, and the choice has stood for so many steps."""
MOST_SCALING = 4
"""Part of a pass's time does not shrink with its tokens, so a small pass is not scaled up to the whole batch."""


def can_choose(key: str) -> bool:
    return RULES[key].low < RULES[key].high


class Seconds(NamedTuple):
    """Of one step, by the trainer's timers."""

    generation: float
    passes: float
    update: float


def stock_share(seconds: Seconds, tokens: Tokens, batch_tokens: int) -> float:
    """What generation's share would have been had the whole batch been scored and trained on.

    So the measure does not move with the choices that are made from it.
    """
    parts = ((seconds.passes, tokens.scored), (seconds.update, tokens.trained))
    training = sum(spent * min(batch_tokens / max(count, 1), MOST_SCALING) for spent, count in parts)
    return seconds.generation / (seconds.generation + training)


class Auto:
    """Chooses the values of the keys that were left to it. Until it has measured, it assumes a share of one half.

    A process's first step pays for compiling and warming up, and is not measured. So a new run settles as its fourth
    step ends, and a resumed one keeps the choice that it had.
    """

    def __init__(self, ext: ExtConfig) -> None:
        self._ext = ext
        self._chosen_at: float | None = None
        self._shares: deque[float] = deque(maxlen=WINDOW_STEPS)
        self._steps_stood = 0
        self._is_warm = False

    @property
    def share(self) -> float | None:
        """That on which today's choices rest."""
        pinned = self._ext.auto.generation_share
        return self._chosen_at if pinned is None else pinned

    def _choices(self, share: float | None) -> dict[str, bool]:
        share = UNMEASURED if share is None else share
        return {key: RULES[key].low <= share < RULES[key].high for key in self._ext.left_to_auto}

    def settings(self) -> ExtConfig:
        return self._ext.with_values({key: SWITCHES[key][is_on] for key, is_on in self._choices(self.share).items()})

    def observe(self, seconds: Seconds, tokens: Tokens, batch_tokens: int) -> str | None:
        """Take in a step. Returns an explanation if this settles or changes the choices, from the next step on."""
        if self._is_warm and sum(seconds) > 0 and batch_tokens:
            self._shares.append(stock_share(seconds, tokens, batch_tokens))
        self._is_warm, self._steps_stood = True, self._steps_stood + 1
        if self._ext.auto.generation_share is not None or len(self._shares) < FIRST_STEPS:
            return None
        share = statistics.median(self._shares)
        if self._chosen_at is not None:
            lower, higher = self._choices(share - MARGIN), self._choices(share + MARGIN)
            has_moved = any(lower[key] == higher[key] != was for key, was in self._choices(self._chosen_at).items())
            if not has_moved or self._steps_stood < LEAST_STEPS_BETWEEN:
                return None
        self._chosen_at, self._steps_stood = share, 0
        return self.explain()

    def explain(self) -> str:
        if self.share is None:
            opening = "auto has not yet measured generation's share of a step"
        else:
            source = "measured" if self._ext.auto.generation_share is None else "was told"
            opening = f"auto {source} that generation takes {self.share:.0%} of a stock step"
        choices = [
            f"{RULES[key].name.replace('_', ' ')}: {'on' if is_on else 'off'}, as {RULES[key].why}"
            for key, is_on in self._choices(self.share).items()
        ]
        return f"{opening}, and chose as follows. {'; '.join(choices).capitalize()}."

    def metrics(self) -> dict[str, float]:
        now = self.settings()
        metrics: dict[str, float] = {rule.name: int(_is_on(now, key)) for key, rule in RULES.items()}
        metrics["settled"] = int(self.share is not None)
        return metrics | ({"generation_share": statistics.median(self._shares)} if self._shares else {})

    def state_dict(self) -> dict[str, Any]:
        return {"chosen_at": self._chosen_at, "shares": list(self._shares), "steps_stood": self._steps_stood}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._chosen_at, self._steps_stood = state["chosen_at"], state["steps_stood"]
        self._shares = deque(state["shares"], maxlen=WINDOW_STEPS)


def _is_on(ext: ExtConfig, key: str) -> bool:
    return ext != ext.with_values({key: SWITCHES[key][False]})

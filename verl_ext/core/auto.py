"""``+ext=auto``: measures where a step's time goes, and switches on what saves time there."""

import statistics
from collections import deque
from typing import Any, NamedTuple

from verl_ext.config import SWITCHES, ExtConfig

NAMES = {
    "skip_zero_advantage": "skipping",
    "skip_unused_passes": "skipped_passes",
    "prompts.enable": "prompt_memory",
    "majority_ratio": "thinning",
}
THINNING = "majority_ratio"
"""The one key whose value rests on the timers. The others are always on."""
THIN_BELOW = 0.5
FIRST_STEPS, WINDOW_STEPS = 3, 5
"""The first choice rests on the median of so many measured steps, and a later one on that of so many."""
MARGIN, LEAST_STEPS_BETWEEN = 0.08, 20
"""The choice changes only when the share is this far past the limit, and the choice has stood for so many steps."""
MEASURE_EVERY = 8
"""While it thins, one step in so many is left unthinned, to be measured."""


class Seconds(NamedTuple):
    """Of one step, by the trainer's timers."""

    generation: float
    training: float


class Auto:
    """Chooses the values of the keys that were left to it. Until it has measured, it does not thin.

    Only unthinned steps are measured, and as they ran. Part of a step's time does not shrink with its tokens, so no
    step tells what a larger one would have taken.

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
        """That on which today's choice rests."""
        pinned = self._ext.auto.generation_share
        return self._chosen_at if pinned is None else pinned

    @property
    def _thins(self) -> bool:
        return THINNING in self._ext.left_to_auto and self.share is not None and self.share < THIN_BELOW

    @property
    def _thins_this_step(self) -> bool:
        is_measured = self._ext.auto.generation_share is None and (self._steps_stood + 1) % MEASURE_EVERY == 0
        return self._thins and not is_measured

    def settings(self) -> ExtConfig:
        if THINNING not in self._ext.left_to_auto:
            return self._ext
        return self._ext.with_values({THINNING: SWITCHES[THINNING][self._thins_this_step]})

    def observe(self, seconds: Seconds) -> str | None:
        """Take in a step. Returns an explanation if this settles or changes the choice, from the next step on."""
        if self._is_warm and sum(seconds) > 0 and not self._thins_this_step:
            self._shares.append(seconds.generation / sum(seconds))
        self._is_warm, self._steps_stood = True, self._steps_stood + 1
        if self._ext.auto.generation_share is not None or len(self._shares) < FIRST_STEPS:
            return None
        share = statistics.median(self._shares)
        if self._chosen_at is not None:
            has_moved = share >= THIN_BELOW + MARGIN if self._chosen_at < THIN_BELOW else share < THIN_BELOW - MARGIN
            if not has_moved or self._steps_stood < LEAST_STEPS_BETWEEN:
                return None
        self._chosen_at, self._steps_stood = share, 0
        return self.explain()

    def explain(self) -> str:
        choices = "; ".join(
            f"{NAMES[key].replace('_', ' ')}: {'on' if key != THINNING or self._thins else 'off'}"
            for key in self._ext.left_to_auto
        )
        if THINNING not in self._ext.left_to_auto:
            return f"auto chose as follows. {choices.capitalize()}."
        if self.share is None:
            opening = "auto has not yet measured generation's share of a step"
        else:
            source = "measured" if self._ext.auto.generation_share is None else "was told"
            opening = f"auto {source} that generation takes {self.share:.0%} of a step"
        why = "Thinning pays only where training takes longer than generation."
        return f"{opening}, and chose as follows. {choices.capitalize()}. {why}"

    def metrics(self) -> dict[str, float]:
        now = self.settings()
        metrics: dict[str, float] = {name: int(_is_on(now, key)) for key, name in NAMES.items()}
        metrics["settled"] = int(self.share is not None)
        return metrics | ({"generation_share": statistics.median(self._shares)} if self._shares else {})

    def state_dict(self) -> dict[str, Any]:
        return {"chosen_at": self._chosen_at, "shares": list(self._shares), "steps_stood": self._steps_stood}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._chosen_at, self._steps_stood = state["chosen_at"], state["steps_stood"]
        self._shares = deque(state["shares"], maxlen=WINDOW_STEPS)


def _is_on(ext: ExtConfig, key: str) -> bool:
    return ext != ext.with_values({key: SWITCHES[key][False]})

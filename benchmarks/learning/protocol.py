"""What was fixed before any method was tuned: the sizes, the targets, the grids and the seeds."""

from typing import NamedTuple

PROMPTS, GROUP = 16, 8
CLIP_LOW, CLIP_HIGH, DUAL_CLIP = 0.2, 0.28, 3.0
SHARES = (0.3, 0.5, 0.7)
"""Of a stock step's time, what generation takes."""
MINI_BATCHES = (1, 2, 4, 8, 16)


class Setting(NamedTuple):
    """What is tuned for each arm, stock GRPO included."""

    rate: float
    mini_batches: int


class Rules(NamedTuple):
    target: float
    """The pass rate on held-out problems."""
    evaluate_every: int
    most_steps: int
    rates: tuple[float, ...]
    tuning_seeds: range
    report_seeds: range
    smoothing: int = 1
    """How many neighbouring scores are averaged before they are held against the target."""
    setting: Setting | None = None
    """Stock GRPO's best, which every arm takes, on a task that is too slow to tune each arm on."""
    unscored_steps: tuple[int, ...] = ()
    """Early steps, far from the target, at which a slow evaluation is left out."""


_RATES = (3e-4, 4.2e-4, 6e-4, 8.5e-4, 1.2e-3, 1.7e-3, 2.4e-3, 3.4e-3, 4.8e-3)
RULES = {
    "sums": Rules(0.8, 3, 240, _RATES, range(4), range(100, 108)),
    "dial": Rules(0.8, 3, 240, _RATES, range(4), range(100, 108)),
    "chains": Rules(0.58, 4, 480, _RATES, range(8), range(100, 116)),
    # Its target is nine tenths of the gain that stock GRPO's best setting makes in 48 steps on the tuning seeds, by
    # the mean of the last four scores, rounded down to a whole percent.
    "words": Rules(0.56, 2, 96, (5e-6, 1e-5, 2e-5, 4e-5), range(2), range(100, 103), 3, Setting(1e-5, 4), (2, 4, 8)),
}

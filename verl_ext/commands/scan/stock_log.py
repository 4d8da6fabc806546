"""What a stock run's log adds to its dumps: how long a step takes, and how many tokens its texts have."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from verl_ext.commands.report import spending
from verl_ext.errors import ExtError
from verl_ext.io.logs import Metrics, read_metrics, series


@dataclass(frozen=True)
class Timing:
    """Of the mean step, in seconds."""

    generation: float
    training: float
    """The log-prob passes and the update."""
    other: float

    @property
    def generation_share(self) -> float:
        return self.generation / (self.generation + self.training)

    def seconds(self, price: float) -> float:
        return price * (self.generation + self.training) + self.other


class StockLog:
    def __init__(self, path: Path, notes: list[str]) -> None:
        self._metrics = read_metrics(path, notes)
        timed = list(series(self._metrics, "timing_s/step"))
        warm = {step: self._metrics[step] for step in timed[1:] or timed}  # the first step pays for compiling
        spent = [spending.per_step(warm, spending.phase(name)) for name in (*spending.PHASES, "other")]
        generation, passes, update, other = (each or 0 for each in spent)
        if not (generation and update):
            raise ExtError(f"--log {path} has no timing_s/step, timing_s/gen and timing_s/update_actor for its steps.")
        self.timing = Timing(generation, passes + update, other)
        if not spending.is_stock(self._metrics):
            raise ExtError(f"--log {path} is of a run that changed its updates. Name a log of stock verl or +ext=none.")
        if any(series(self._metrics, "training/filter_groups/evicted_samples").values()):
            notes.append(
                "The groups that filter_groups dropped are not in the dumps, so every choice gains too little."
            )
        if any(series(self._metrics, "training/off_policy/trajectory_staleness_worst/max").values()):
            notes.append("This run is asynchronous, so its timings miss the generation that overlaps training.")

    def mean_lengths(self, steps: Collection[int]) -> tuple[float, float] | None:
        """Of a row's prompt and of its response, if the log has most of these steps."""
        shared: Metrics = {step: values for step, values in self._metrics.items() if step in steps}
        prompts, responses = (series(shared, f"{name}_length/mean").values() for name in ("prompt", "response"))
        if 2 * min(len(prompts), len(responses)) <= len(steps):
            return None
        return statistics.fmean(prompts), statistics.fmean(responses)

"""A step under each choice of ``+ext=``, as a table, and the one to try."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from verl_ext.analysis.comparison import spread
from verl_ext.analysis.forecast.play import Usage
from verl_ext.analysis.forecast.stock_log import Timing
from verl_ext.choices import CHOICES, configure
from verl_ext.config import ExtConfig
from verl_ext.core.economy.price import price

STOCK = "+ext=none"
SHARES = (0.3, 0.5, 0.7)
"""Of a step that generation takes, for when no log tells. verl's published runs lie between the first and the last."""
_VARIATIONS: list[tuple[str, dict[str, Any]]] = [
    ("none", {"skip_zero_advantage": True, "skip_unused_passes": True}),
]
_WORTH_A_CHANGE = 1.05


def options() -> Iterator[tuple[str, ExtConfig]]:
    """Overrides and their settings. Stock comes first, and then those that switch the fewest methods on."""
    found = [*((name, {}) for name in CHOICES if CHOICES[name] or name == "none"), *_VARIATIONS]
    for choice, keys in sorted(found, key=lambda each: _parts(configure(*each))):
        words = [f"+ext={choice}", *(f"ext.{key}={str(value).lower()}" for key, value in keys.items())]
        yield " ".join(words), configure(choice, keys)


def _parts(ext: ExtConfig) -> tuple[bool, ...]:
    return ext.replay.enable, ext.prefix.enable, ext.majority_ratio is not None, ext.skip_zero_advantage


@dataclass(frozen=True)
class Forecast:
    usages: Mapping[str, Usage]
    """Of a whole step, by its overrides."""
    timing: Timing | None

    def time(self, option: str, share: float | None = None) -> float:
        """Over that of a stock step. A generation ``share`` stands in for the log."""
        own, stock = self.usages[option].tokens, self.usages[STOCK].tokens
        if share is not None or self.timing is None:
            return price(own, stock, SHARES[1] if share is None else share)
        return self.timing.seconds(price(own, stock, self.timing.generation_share)) / self.timing.seconds(1)

    def signal_rate(self, option: str) -> float:
        """Fresh signal in a second, over stock's. Where the grades show none, all steps count alike."""
        stock = self.usages[STOCK].signal
        return (self.usages[option].signal / stock if stock else 1) / self.time(option)

    def best(self) -> str:
        """The first that is nearly as good as any, so that a toss-up goes to the simpler."""
        rates = {option: self.signal_rate(option) for option in self.usages}
        return next(option for option, rate in rates.items() if _WORTH_A_CHANGE * rate >= max(rates.values()))

    def table(self) -> list[list[str]]:
        times = ["Seconds", "Time"] if self.timing else [f"Time at {share:.0%}" for share in SHARES]
        rows = [["A step under", "Generated", "Scored", "Trained", *times, "Signal a second"]]
        for option, usage in self.usages.items():
            if self.timing:
                cells = [f"{self.time(option) * self.timing.seconds(1):,.1f}", f"{self.time(option):.2f}"]
            else:
                cells = [f"{self.time(option, share):.2f}" for share in SHARES]
            tokens = (spread([count], ",.0f") for count in usage.tokens)
            rows.append([option, *tokens, *cells, f"{self.signal_rate(option):.2f}"])
        return rows

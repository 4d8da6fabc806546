"""A step under each choice of ``+ext=``, as a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from verl_ext.choices import CHOICES, configure
from verl_ext.commands.report.comparison import spread
from verl_ext.commands.scan.play import Usage
from verl_ext.commands.scan.stock_log import Timing
from verl_ext.config import ExtConfig
from verl_ext.core.price import price

STOCK = "+ext=none"
SHARES = (0.3, 0.5, 0.7)
"""Of a step that generation takes, for when no log tells. verl's published runs lie between the first and the last."""


def auto_at(share: float) -> tuple[str, ExtConfig]:
    return _option("auto", {"auto.generation_share": round(share, 2)})


def options(share: float | None) -> Iterator[tuple[str, ExtConfig]]:
    """Overrides and their settings, with stock first. ``share`` is generation's, if it is known."""
    yield _option("none", {})
    yield from map(auto_at, (SHARES[0], SHARES[-1]) if share is None else (share,))
    yield from (_option(choice, {}) for choice, keys in CHOICES.items() if keys and choice != "auto")
    yield _option("none", {"prompts.enable": True})


def _option(choice: str, keys: Mapping[str, Any]) -> tuple[str, ExtConfig]:
    words = [f"+ext={choice}", *(f"ext.{key}={str(value).lower()}" for key, value in keys.items())]
    return " ".join(words), configure(choice, keys)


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

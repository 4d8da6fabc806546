"""The form that every kind of log is read into."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Metrics = dict[int, dict[str, float]]
"""step -> name -> value"""

_REPR = re.compile(r"(?:(?:np|numpy)\.\w+|tensor|array)\(([^,()]+)(?:, *\w+=[^()]*)?\)")
_MOST_NAMES = 3
_OLD_SCORE = "val/test_score/"  # of verl 0.2 and its forks


def as_number(value: Any) -> float | None:
    """A number, its text, or the repr of a NumPy or torch scalar. NaN for a null, and None for anything else."""
    if value is None:
        return math.nan
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().replace("\u2212", "-")
        value = match[1] if (match := _REPR.fullmatch(value)) else value
        value = {"true": 1, "false": 0}.get(value.lower().removeprefix("np.").rstrip("_"), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_step(value: Any) -> int | None:
    number = as_number(value)
    return int(number) if number is not None and number >= 0 and number.is_integer() else None


@dataclass
class Part:
    """What one start of one run logged, or several starts that appended to one file."""

    path: Path
    name: str | None = None
    """The run's name, if the log holds it."""
    records: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _unreadable: dict[str, list[str]] = field(default_factory=dict)

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in values.items():
            if name.startswith(_OLD_SCORE):
                name = f"val-core/{name.removeprefix(_OLD_SCORE)}/reward/mean@1"
            number = as_number(value)
            if number is not None and math.isfinite(number):
                numbers[name] = number
            elif number is None or name.startswith("val-core/"):  # many of verl's statistics are NaN now and then
                self._unreadable.setdefault(name, []).append(f"{name} is {value!r:.40} at step {step}")
        self.records.append((step, numbers))

    def absorb(self, other: "Part") -> None:
        """Take in other metrics of the same steps."""
        steps = dict(self.records)
        for step, values in other.records:
            steps.setdefault(step, {}).update(values)
        self.records = sorted(steps.items())
        self._unreadable |= other._unreadable

    def notes(self) -> Iterator[str]:
        yield from (f"{self.path}: {problem}." for problem in self.problems)
        if self._unreadable:
            examples = [
                first + f" (and {len(rest)} more time{'s' * (len(rest) > 1)})" * bool(rest)
                for first, *rest in sorted(self._unreadable.values(), key=lambda each: "val-core/" not in each[0])
            ]
            if len(examples) > _MOST_NAMES:
                examples[_MOST_NAMES:] = [f"and {len(examples) - _MOST_NAMES} more metrics"]
            yield f"{self.path}: values that are not finite numbers are left out: {'; '.join(examples)}."


def is_training(values: Mapping[str, float]) -> bool:
    return "training/global_step" in values or "timing_s/step" in values


def resumed_at(metrics: Metrics) -> int | None:
    """The first step that it trained, if the log lacks the run's beginning."""
    first = next((step for step, values in metrics.items() if is_training(values)), 0)
    return first if first > 1 and 0 not in metrics else None


def series(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: values[name] for step, values in metrics.items() if name in values}


def weighted_mean(metrics: Metrics, name: str, weight: str) -> float | None:
    pairs = [(values[name], values.get(weight, 0)) for values in metrics.values() if name in values]
    total = sum(count for _, count in pairs)
    return sum(value * count for value, count in pairs) / total if total else None

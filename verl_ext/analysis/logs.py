"""Reads what verl's ``file`` logger writes."""

import json
import math
import re
from pathlib import Path

from verl_ext.data.readers import open_text
from verl_ext.errors import ExtError

Metrics = dict[int, dict[str, float]]
"""step -> name -> value"""

_RECORD_START = re.compile(r'\{\s*"step"\s*:')


def natural_order(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def read_metrics(path: Path) -> Metrics:
    """One run, from a log, or from a folder that holds one log for each restart.

    A line that a kill cut short is passed over. Where a resume went back, the abandoned steps are forgotten.
    """
    steps: Metrics = {}
    for part in sorted(path.rglob("*.jsonl"), key=natural_order) if path.is_dir() else [path]:
        try:
            with open_text(part) as file:
                for number, line in enumerate(file, start=1):
                    if record := _parse(line, f"{part}, line {number}"):
                        _add(steps, *record)
        except (OSError, UnicodeError) as error:
            raise ExtError(f"Can't read {part}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    return steps


def _parse(line: str, where: str) -> tuple[int, dict[str, float]] | None:
    line = line.strip().strip("\0")
    # If logs were joined after a cut, a whole record follows the stump on its line.
    for start in sorted({0, *(match.start() for match in _RECORD_START.finditer(line))}):
        try:
            record = json.loads(line[start:])
            values = record["data"].items()
            return int(record["step"]), {k: v for k, v in values if isinstance(v, int | float) and math.isfinite(v)}
        except json.JSONDecodeError:
            continue
        except (KeyError, TypeError, AttributeError, ValueError):
            break
    else:
        if _RECORD_START.match(line) or '{"step":'.startswith(line):
            return None
    raise ExtError(f"{where}: is not a record of verl's file logger, which trainer.logger=[console,file] turns on.")


def _add(steps: Metrics, step: int, values: dict[str, float]) -> None:
    # A resumed run may first validate at its checkpoint's step, which adds to that step.
    first_abandoned = step if "training/global_step" in values else step + 1
    while steps and next(reversed(steps)) >= first_abandoned:
        steps.popitem()
    steps.setdefault(step, {}).update(values)


def series(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: values[name] for step, values in metrics.items() if name in values}


def weighted_mean(metrics: Metrics, name: str, weight: str) -> float | None:
    pairs = [(values[name], values.get(weight, 0)) for values in metrics.values() if name in values]
    total = sum(count for _, count in pairs)
    return sum(value * count for value, count in pairs) / total if total else None

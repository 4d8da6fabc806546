"""Reads what verl's ``file`` logger writes."""

import json
from pathlib import Path

Metrics = dict[int, dict[str, float]]
"""step -> name -> value"""


def read_metrics(path: Path) -> Metrics:
    """The complete lines of a log that may still be growing."""
    steps: Metrics = {}
    if path.exists():
        for line in path.read_bytes().split(b"\n")[:-1]:
            record = json.loads(line)
            steps.setdefault(record["step"], {}).update(record["data"])
    return steps


def series(metrics: Metrics, name: str) -> dict[int, float]:
    return {step: values[name] for step, values in metrics.items() if name in values}

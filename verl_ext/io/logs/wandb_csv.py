"""Reads a CSV export of Weights & Biases: a chart's, with columns "RUN - METRIC", or one run's history."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from verl_ext.errors import ExtError
from verl_ext.io.files import open_text
from verl_ext.io.formats import DECIMAL_COMMA, read_table
from verl_ext.io.logs.metrics import Part, as_step

_STEP_COLUMNS = ("step", "_step", "training/global_step")
_VALIDATION = re.compile(r"(?:(.*?) - )??(val-(?:core|aux)/.*)")


def is_log(path: Path) -> bool:
    with open_text(path, "replace") as file:
        return any(cell.strip().lower() in _STEP_COLUMNS for cell in re.split(r'[,;\t|"\n]', file.read(1 << 16)))


def read(path: Path) -> list[Part]:
    _, rows = read_table(path, _STEP_COLUMNS)
    _, header = next(rows, (1, []))
    if not (step_column := next((name for each in _STEP_COLUMNS for name in header if name.lower() == each), None)):
        raise ExtError(f"{path} has no column Step or _step. Export a chart whose x axis is the step.")
    columns = [_split(name) if name != step_column else None for name in header]
    runs: dict[str | None, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for where, cells in ((f"{path}, line {line}", cells) for line, cells in rows if cells != header):
        if any(cells[len(header) :]):
            raise ExtError(f"{where}: has {len(cells)} cells under {len(header)} columns.")
        if comma := next(filter(DECIMAL_COMMA.fullmatch, cells), None):
            raise ExtError(f"{where}: has {comma!r}. Write a decimal with a point, and a thousand as 1000.")
        text = dict(zip(header, cells, strict=False)).get(step_column, "")
        if (step := as_step(text)) is None:
            raise ExtError(f"{where}: its step is {text!r}, which is not a whole number.")
        for column, cell in zip(columns, cells, strict=False):
            if column and cell and runs[column[0]][step].setdefault(column[1], cell) != cell:
                raise ExtError(f"{where}: step {step} has a second value of {column[1]}. Give runs distinct names.")
    parts = [Part(path, name) for name in runs]
    for part in parts:
        for record in sorted(runs[part.name].items()):
            part.add(*record)
    return parts


def _split(column: str) -> tuple[str | None, str] | None:
    """The run and the metric, or None for a column that W&B or pandas added."""
    # Both a run's name and a benchmark's may hold the separator.
    run, metric = match.groups() if (match := _VALIDATION.fullmatch(column)) else column.rpartition(" - ")[::2]
    return (run or None, metric) if "/" in metric and not metric.endswith(("__MIN", "__MAX")) else None


def merge(parts: Sequence[Part]) -> list[Part]:
    """A chart's export has one metric of several runs, so a run's metrics lie in several files."""
    merged: dict[object, Part] = {}
    for part in parts:
        whole = merged.setdefault(part.name or part.path, part)
        if whole is not part:
            whole.absorb(part)
    return list(merged.values())

"""Reads what verl's ``file`` logger writes."""

import json
import re
from pathlib import Path
from typing import Any

from verl_ext.errors import ExtError
from verl_ext.io.files import open_text
from verl_ext.io.logs.metrics import Part, as_step

_RECORD_START = re.compile(r'\{\s*"step"\s*:')


def is_log(path: Path) -> bool:
    """Tells it from rollout dumps, and other JSON lines that lie in a run's folder."""
    with open_text(path, "replace") as file:
        return bool(re.match(r'\s*\{\s*(?:"step"\s*:[^,]*,\s*)?"data"\s*:\s*\{', file.read(1024)))


def read(path: Path) -> list[Part]:
    part = Part(path)
    with open_text(path, "replace") as file:
        for number, line in enumerate(file, start=1):
            if not (line := line.strip().strip("\0\ufeff")):
                continue
            if record := _parse(line, f"{path}, line {number}"):
                part.add(*record)
            else:
                part.problems.append(f"line {number} is cut short or damaged, and is left out")
    return [part]


def _parse(line: str, where: str) -> tuple[int, dict[str, Any]] | None:
    # If logs were joined after a cut, a whole record follows the stump on its line.
    for start in sorted({0, *(match.start() for match in _RECORD_START.finditer(line))}):
        try:
            record = json.loads(line[start:])
        except (ValueError, RecursionError):
            continue
        has_data = isinstance(record, dict) and isinstance(record.get("data"), dict)
        if has_data and (step := as_step(record.get("step"))) is not None:
            return step, record["data"]
        break
    else:
        if _RECORD_START.match(line) or '{"step":'.startswith(line):
            return None
    raise ExtError(f"{where}: is not a record of verl's file logger, which trainer.logger=[console,file] turns on.")

"""What is known of each prompt, in a form small enough for millions, and the file that holds it."""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from verl_ext.core.records import PromptKey

_PACKED = struct.Struct("<fffH")


class Result(NamedTuple):
    passes: float
    failures: float
    """Both are discounted counts of rollouts."""
    tokens: float
    """Generated, for each rollout."""
    rested: int = 0
    """How many of its turns it has sat out since it was last sent."""


class Results:
    """A mapping from a prompt's key to its ``Result``, of about 133 bytes an entry."""

    def __init__(self, entries: Iterable[tuple[PromptKey, Result]] = ()) -> None:
        self._packed = {int(key, 16): _PACKED.pack(*result) for key, result in entries}

    def __len__(self) -> int:
        return len(self._packed)

    def __setitem__(self, key: PromptKey, result: Result) -> None:
        self._packed[int(key, 16)] = _PACKED.pack(*result)

    def get(self, key: PromptKey) -> Result | None:
        packed = self._packed.get(int(key, 16))
        return Result(*_PACKED.unpack(packed)) if packed else None

    def items(self) -> Iterator[tuple[PromptKey, Result]]:
        for key, packed in self._packed.items():
            yield PromptKey(f"{key:032x}"), Result(*_PACKED.unpack(packed))


def to_lines(entries: Iterable[tuple[PromptKey, Result]]) -> Iterator[str]:
    """JSON lines, as ``ext.prompts.memory`` takes them."""
    for key, (passes, failures, tokens, rested) in entries:
        counts = f'"passes": {passes:.9g}, "failures": {failures:.9g}, "tokens": {tokens:.9g}, "rested": {rested}'
        yield f'{{"key": "{key}", {counts}}}\n'


def from_lines(lines: Iterable[str]) -> Iterator[tuple[PromptKey, Result]]:
    """Raises a ``ValueError`` that names the first bad line. ``tokens`` and ``rested`` may be left out."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _parse(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: {error}") from None


def _parse(line: str) -> tuple[PromptKey, Result]:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one JSON object ({error.msg})") from None
    if not isinstance(entry, dict) or not {"key", "passes", "failures"} <= entry.keys():
        raise ValueError("it needs the fields key, passes and failures")
    if not isinstance(entry["key"], str) or not re.fullmatch("[0-9a-fA-F]{32}", entry["key"]):
        raise ValueError(f"its key {str(entry['key'])[:40]!r} is not 32 hexadecimal digits")
    values = [entry.get(name, 0) for name in Result._fields]
    for name, value in zip(Result._fields, values, strict=True):
        if type(value) not in (int, float) or not 0 <= value < (1 << 16 if name == "rested" else 1e12):
            raise ValueError(f"its {name} is {str(value)[:40]!r}, which is not a count")
    return PromptKey(entry["key"]), Result(values[0], values[1], values[2], math.floor(values[3]))

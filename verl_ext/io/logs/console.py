"""Finds the lines of verl's ``console`` logger among whatever else a job printed."""

import re
from collections.abc import Iterator
from pathlib import Path

from verl_ext.io.files import open_text
from verl_ext.io.logs.metrics import Part

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STEP = re.compile(r"(?<![A-Za-z_/])step:(\d+)(?= - \S)")
# A name may hold spaces, dashes and colons, as it holds a data source's. Progress bars get glued to the last value.
_PAIR = re.compile(r" - (.+?):([^\s:]+?)(?=Training Progress|\s|$)")


def is_log(path: Path) -> bool:
    """W&B keeps a copy of the console beside its own file, which has the same steps."""
    return path.parts[-2:] != ("files", "output.log") and any(_records(path))


def read(path: Path) -> list[Part]:
    part = Part(path)
    for record in _records(path):
        part.add(*record)
    return [part]


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    with open_text(path, "replace") as file:
        for line in file:
            if "step:" in line:
                _, *pieces = _STEP.split(_COLOUR.sub("", line))
                for step, text in zip(pieces[::2], pieces[1::2], strict=True):
                    values = dict(_PAIR.findall(text))
                    if any("/" in name for name in values):  # a model's printed answer may hold "step:1 - a:2"
                        yield int(step), values

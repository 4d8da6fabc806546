"""The file of prompts' results that a checkpoint holds, and that ``ext.prompts.memory`` names."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from verl_ext.core.prompts.results import Result, Results
from verl_ext.core.records import PromptKey
from verl_ext.errors import ExtError
from verl_ext.io.atomic import write_atomically

MEMORY = "prompts.jsonl"


class _Line(BaseModel, strict=True):
    key: PromptKey = Field(pattern="^[0-9a-fA-F]{32}$")
    passes: float = Field(ge=0, lt=1e12)
    failures: float = Field(ge=0, lt=1e12)
    tokens: float = Field(default=0, ge=0, lt=1e12)
    rested: int = Field(default=0, ge=0, lt=1 << 16)


def write_results(path: Path, results: Results) -> None:
    write_atomically(path, (json.dumps({"key": key, **each._asdict()}) + "\n" for key, each in results.items()))


def read_results(path: Path) -> Iterator[tuple[PromptKey, Result]]:
    """Raises a ``ValueError`` that names the first bad line."""
    with open(path, encoding="utf-8-sig") as file:
        for number, text in (each for each in enumerate(file, 1) if each[1].strip()):
            try:
                line = _Line.model_validate_json(text)
            except ValidationError as error:
                problem = error.errors()[0]
                raise ValueError(": ".join([f"line {number}", *map(str, problem["loc"]), problem["msg"]])) from None
            yield line.key, Result(line.passes, line.failures, line.tokens, line.rested)


def read_seed(name: str) -> Iterator[tuple[PromptKey, Result]]:
    is_empty = True
    try:
        for entry in read_results(Path(name).expanduser()):
            is_empty = False
            yield entry
        if is_empty:
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", None) or error
        advice = f"Name a checkpoint's verl_ext/{MEMORY}."
        raise ExtError(f"ext.prompts.memory={name} can't be read: {cause}. {advice}") from None

"""The file of prompts' results that a checkpoint holds, and that ``ext.prompts.memory`` names."""

from collections.abc import Iterator
from pathlib import Path

from verl_ext.core.prompts.keys import PromptKey
from verl_ext.core.prompts.results import Result, Results, from_lines, to_lines
from verl_ext.errors import ExtError
from verl_ext.io.atomic import write_atomically

MEMORY = "prompts.jsonl"


def write_results(path: Path, results: Results) -> None:
    write_atomically(path, to_lines(results.items()))


def read_results(path: Path) -> Iterator[tuple[PromptKey, Result]]:
    with open(path, encoding="utf-8-sig") as file:
        yield from from_lines(file)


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

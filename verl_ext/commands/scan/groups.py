"""The groups in a run's dumps, with their grades and lengths."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from verl_ext.errors import ExtError
from verl_ext.io.dumps import DumpedRow

CHARACTERS_PER_TOKEN = 3.5
TokenCounter = Callable[[str], int]


class Outcome(NamedTuple):
    """Of one episode. Its rows and tokens are summed over its outputs."""

    score: float
    passed: bool | None
    rows: int = 0
    prompt: int = 0
    response: int = 0


@dataclass(slots=True)
class DumpedGroup:
    first: DumpedRow
    outcomes: dict[int, Outcome] = field(default_factory=dict)

    @property
    def is_prefixed(self) -> bool:
        return bool(self.first.ext and self.first.ext.get("bucket"))


def token_counter(name: str | None) -> TokenCounter:
    if name is None:
        return lambda text: math.ceil(len(text) / CHARACTERS_PER_TOKEN)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ExtError(f"Can't load --tokenizer {name}: {error}") from None
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def read_steps(rows: Iterable[DumpedRow], count_tokens: TokenCounter) -> Iterator[list[DumpedGroup]]:
    """The groups of each step."""
    for _, members in groupby(rows, key=lambda row: row.step):
        groups: dict[str, DumpedGroup] = {}
        for row in members:
            outcomes = groups.setdefault(row.group, DumpedGroup(row)).outcomes
            episode = len(outcomes) if row.episode is None else row.episode
            old = outcomes.get(episode, Outcome(0, None))
            prompt, response = old.prompt + count_tokens(row.input), old.response + max(count_tokens(row.output), 1)
            outcomes[episode] = Outcome(row.score, row.passed, old.rows + 1, prompt, response)
        yield list(groups.values())

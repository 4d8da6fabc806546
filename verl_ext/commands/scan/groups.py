"""The groups in a run's dumps, with their grades and lengths and without their responses."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from verl_ext.core.prompts.keys import PromptKey
from verl_ext.core.signal import PassCount
from verl_ext.errors import ExtError
from verl_ext.io.dumps import DumpedRow

CHARACTERS_PER_TOKEN = 3.5
TokenCounter = Callable[[str], int]


class Outcome(NamedTuple):
    """Of one episode. Its tokens are summed over its outputs."""

    score: float
    passed: bool | None
    prompt_tokens: int
    response_tokens: int


@dataclass(slots=True)
class DumpedGroup:
    step: int
    key: PromptKey
    """A hash of its input and its ground truth. Only the training file can give the prompt's lasting key."""
    is_prefixed: bool
    outcomes: list[Outcome] = field(default_factory=list)
    rows: int = 0

    @property
    def is_graded(self) -> bool:
        return all(each.passed is not None for each in self.outcomes)

    @property
    def count(self) -> PassCount:
        return PassCount(sum(bool(each.passed) for each in self.outcomes), len(self.outcomes))


def token_counter(name: str | None) -> TokenCounter:
    if name is None:
        return lambda text: math.ceil(len(text) / CHARACTERS_PER_TOKEN)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ExtError(f"Can't load --tokenizer {name}: {error}") from None
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def truth_text(truth: Any) -> str:
    return json.dumps(truth, sort_keys=True, default=str)


def read_steps(
    rows: Iterable[DumpedRow], count_tokens: TokenCounter, meet: Callable[[PromptKey, DumpedRow], None] | None = None
) -> Iterator[list[DumpedGroup]]:
    """The groups of each step. ``meet`` is shown the first row of each."""
    for step, members in groupby(rows, key=lambda row: row.step):
        groups: dict[int, DumpedGroup] = {}
        places: dict[tuple[int, int | None], int] = {}
        prompt, prompt_tokens = "", 0
        for row in members:
            if (group := groups.get(name := hash(row.group))) is None:
                text = f"{row.input}\0{truth_text(row.truth)}".encode(errors="replace")
                key = PromptKey(hashlib.blake2b(text, digest_size=16).hexdigest())
                group = groups[name] = DumpedGroup(step, key, bool(row.ext and row.ext.get("bucket")))
                if meet:
                    meet(key, row)
            if row.input != prompt:
                prompt, prompt_tokens = row.input, count_tokens(row.input)
            place = len(group.outcomes)
            if row.episode is not None:
                place = places.setdefault((name, row.episode), place)
            tokens = prompt_tokens, max(count_tokens(row.output), 1)
            if place == len(group.outcomes):
                group.outcomes.append(Outcome(row.score, row.passed, *tokens))
            else:
                _, _, *before = group.outcomes[place]
                group.outcomes[place] = Outcome(row.score, row.passed, before[0] + tokens[0], before[1] + tokens[1])
            group.rows += 1
        yield list(groups.values())

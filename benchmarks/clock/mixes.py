"""The three workloads, fixed before anything was tuned.

The data has 80 responses of Qwen3-30B-A3B-Thinking-2507 to each problem of AIME 2024, AIME 2025 and MATH-500, from
"Best-of-Infinity" (Komiyama et al., github.com/jkomiyama/BoInf-code-publish). Each line of the file is one problem:
``{"set": "aime2024", "tokens": [6721, ...], "passed": [1, ...]}``.
"""

import functools
import json
import random
from pathlib import Path
from typing import NamedTuple

PROMPT_TOKENS = 128
"""Assumed. The data has no prompts."""


class Mix(NamedTuple):
    sets: tuple[str, ...]
    limit: int
    """A longer response is cut here, and fails."""


MIXES = {
    "hard_16k": Mix(("aime2024", "aime2025"), 16384),
    "hard_32k": Mix(("aime2024", "aime2025"), 32768),
    "easy_32k": Mix(("math500",), 32768),
}


class Response(NamedTuple):
    tokens: int
    passed: bool


class Workload:
    def __init__(self, path: Path, mix: Mix) -> None:
        self._problems = [
            [
                Response(min(tokens, mix.limit), bool(passed) and tokens <= mix.limit)
                for tokens, passed in zip(line["tokens"], line["passed"], strict=True)
            ]
            for line in map(json.loads, path.read_text().splitlines())
            if line["set"] in mix.sets
        ]

    def group(self, prompt: int, size: int) -> list[Response]:
        """Prompts go through the problems in shuffled rounds. Every arm gets the same responses to a prompt."""
        turn, place = divmod(prompt, len(self._problems))
        return random.Random(prompt).sample(self._problems[_shuffled(len(self._problems), turn)[place]], size)


@functools.cache
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)

"""Makes a file for ``ext.prompts.memory`` from dumps, which hold each prompt's text and not its key."""

import json
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from verl_ext.commands.scan.groups import DumpedGroup
from verl_ext.config import PromptsConfig
from verl_ext.core.prompts.keys import PromptKey, prompt_key
from verl_ext.core.prompts.memory import PromptMemory
from verl_ext.core.prompts.results import Result, to_lines
from verl_ext.core.records import Episode, Group, Request, Row
from verl_ext.errors import ExtError
from verl_ext.io.files import write_text
from verl_ext.io.formats import read_file

_LONGEST_ENDING, _MOST_OF_AN_EPOCH = 300, 0.9
_MEDIA = ("images", "videos", "audios")


class MemoryBuilder:
    """A dump's input is a dataset row's messages inside a chat template. So it ends with the last message, and then
    with some text that all inputs share."""

    def __init__(self, out: Path, train_files: Sequence[Path], column: str, dumps: Path) -> None:
        """Checks the files first, as the dumps may take minutes to read."""
        if not train_files:
            raise ExtError("--memory needs the run's --train-files, because a dump does not hold a prompt's key.")
        if any(each.resolve() in (out.resolve(), out.resolve().parent) for each in (*train_files, dumps)):
            raise ExtError(f"--memory {out} is a training file, or lies among the dumps. Name another place.")
        for path in train_files:
            next(_rows([path], column), None)
        self._out, self._train_files, self._column = out, train_files, column
        self._memory = PromptMemory(PromptsConfig())
        self._seen: dict[str, PromptKey] = {}
        """A key for each dumped prompt, by its input and ground truth. The input is reversed, to sort by its end."""

    def observe(self, groups: Sequence[DumpedGroup]) -> None:
        def group(dumped: DumpedGroup) -> Group:
            text = f"{_backwards(dumped.first.input)} {_truth_text(dumped.first.truth)}"
            key = self._seen.setdefault(text, PromptKey(f"{len(self._seen):x}"))
            outcomes = dumped.outcomes.values()
            episodes = [Episode("", [Row("", 0, each.response)], 0, each.score, each.passed) for each in outcomes]
            return Group(Request("", 0, len(episodes), key=key), episodes)

        self._memory.observe([group(each) for each in groups if not each.is_prefixed])

    def write(self, token_scale: float) -> Iterator[str]:
        """Yields what to tell the user."""
        out, train_files, (matches, rows) = self._out, self._train_files, self._match(sorted(self._seen))
        results: dict[PromptKey, Result] = {}
        for dumped, keys in matches.items():
            if result := self._memory.results.get(self._seen[dumped]):
                results |= dict.fromkeys(keys, result._replace(tokens=result.tokens * token_scale))
        if not results:
            raise ExtError(
                f"No prompt in the dumps is a row of {', '.join(map(str, train_files))}, so {out} is not written. "
                "Name the run's data.train_files. Rows with images, video or audio can't be matched."
            )
        write_text(out, to_lines(results.items()))
        yield f"Wrote the results of {len(results):,} of the {rows:,} training prompts to {out}."
        if len(results) < _MOST_OF_AN_EPOCH * rows:
            yield "  That is less than an epoch. The others will start as new prompts."
        if unmatched := len(self._seen) - len(matches):
            yield f"  Prompts of the dumps that match no row, and are left out: {unmatched:,}"

    def _match(self, inputs: Sequence[str]) -> tuple[dict[str, set[PromptKey]], int]:
        """For each dumped prompt, the keys of the rows that explain the most of it; and the number of keys."""
        first, last, column = inputs[0][:_LONGEST_ENDING], inputs[-1], self._column
        endings = [first[:length] for length in range(len(first) + 1) if last.startswith(first[:length])]
        best: dict[str, tuple[int, set[PromptKey]]] = {}
        keys = set()
        for values in _rows(self._train_files, column):
            keys.add(key := prompt_key({**values, "raw_prompt": values[column]}))
            texts = [_backwards(_text_of(message["content"])) for message in values[column]]
            if any(values.get(name) for name in _MEDIA) or not texts[-1]:
                continue
            size, truth = sum(map(len, texts)), _truth_text((values.get("reward_model") or {}).get("ground_truth"))
            for place, ending in enumerate(endings):
                found = [
                    each
                    for each in _starting_with(inputs, ending + texts[-1])
                    if each.endswith((f" {truth}", " null")) and all(text in each for text in texts[:-1])
                ]
                for each in found:
                    if size > best.get(each, (0,))[0]:
                        best[each] = size, set()
                    if size == best[each][0]:
                        best[each][1].add(key)
                if found:
                    endings.insert(0, endings.pop(place))  # the next row most likely has the same
                    break
        return {dumped_key: found for dumped_key, (_, found) in best.items()}, len(keys)


def _rows(files: Sequence[Path], column: str) -> Iterator[dict[str, Any]]:
    for path in files:
        for row in read_file(path, [column], lambda what, where: None):
            messages = row.values.get(column)
            are_messages = isinstance(messages, list) and all(isinstance(m, dict) and "content" in m for m in messages)
            if row.problem or not messages or not are_messages:
                cause = row.problem or f"has no chat messages in {column!r}. Name their column with --prompt-column"
                raise ExtError(f"{path}, {row.where}: {cause}.")
            yield row.values


def _starting_with(inputs: Sequence[str], start: str) -> Sequence[str]:
    return inputs[bisect_left(inputs, start) : bisect_left(inputs, f"{start}\U0010ffff")]


def _truth_text(truth: Any) -> str:
    return json.dumps(truth, sort_keys=True, default=str)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return str(content or "")


def _backwards(text: str) -> str:
    """Templates and tokenizers change white space and Unicode forms, so neither counts."""
    return "".join(unicodedata.normalize("NFKC", text).split())[::-1]

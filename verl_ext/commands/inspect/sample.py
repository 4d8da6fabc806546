"""Keeps as much of the dumps as a page can hold, in one pass and in bounded memory."""

import hashlib
import heapq
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from verl_ext.io.dumps import DumpedRow

_BYTES_FOR_A_ROW = 300
"""Besides its text. It also bounds the number of rows, which is what a browser is slow to take in."""


class Text(NamedTuple):
    """The UTF-8 of a row's own input, its prefix and its new text, compressed as one."""

    packed: bytes
    input_bytes: int
    prefix_bytes: int


class KeptRow(NamedTuple):
    uid: str | None
    episode: int
    score: float
    passed: bool | None
    ext: dict[str, Any]
    text: Text


@dataclass
class KeptGroup:
    step: int
    uid: str | None
    prompt: bytes
    """A hash of its text and its ground truth."""
    input: str
    truth: Any
    rows: list[KeptRow] = field(default_factory=list)
    size: int = 0


class Sample:
    """Prompts are ranked by their hashes, and the last-ranked leave when the page is full.

    So the choice is blind to outcomes, and a prompt that stays has all of its groups: those of every epoch, and the
    parents of the prefixed ones. Only the last-ranked prompt may have lost some, the oldest first.
    """

    def __init__(self, most_bytes: float) -> None:
        self.groups: dict[tuple[int, str], KeptGroup] = {}
        self.is_whole = True
        self._room = most_bytes
        self._leaving: list[tuple[bytes, int, str]] = []  # a heap
        self._left: tuple[bytes, int] = (b"", 0)

    def open(self, row: DumpedRow) -> None:
        """``row`` is the first of a group that is wanted."""
        prompt = hashlib.blake2b(_encode(f"{row.input}\0{row.truth}"), digest_size=12).digest()
        if (prompt, row.step) > self._left:
            group = KeptGroup(row.step, row.group if row.uid else None, prompt, row.input, row.truth)
            self.groups[row.step, row.group] = group
            heapq.heappush(self._leaving, (prompt, row.step, row.group))
            self._spend(group, len(row.input) // 2)

    def add(self, row: DumpedRow) -> None:
        if (group := self.groups.get((row.step, row.group))) is None:
            return
        ext = row.ext or {}
        cut = ext["prefix_chars"] if type(ext.get("prefix_chars")) is int else 0
        text = pack(row.input if row.input != group.input else "", row.output[:cut], row.output[cut:])
        episode = len(group.rows) if row.episode is None else row.episode
        group.rows.append(KeptRow(row.uid, episode, row.score, row.passed, ext, text))
        self._spend(group, len(text.packed) * 4 // 3 + _BYTES_FOR_A_ROW)

    def _spend(self, group: KeptGroup, size: int) -> None:
        group.size += size
        self._room -= size
        while self._room < 0 and len(self.groups) > 1:
            prompt, step, name = heapq.heappop(self._leaving)
            self._room += self.groups.pop((step, name)).size
            self._left, self.is_whole = (prompt, step), False


def pack(own_input: str, prefix: str, rest: str) -> Text:
    parts = [_encode(each) for each in (own_input, prefix, rest)]
    return Text(zlib.compress(b"".join(parts), 3), len(parts[0]), len(parts[1]))


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")

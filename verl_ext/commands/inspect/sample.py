"""Keeps as much of the dumps as a page can hold, in one pass and in bounded memory."""

import base64
import hashlib
import heapq
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

from verl_ext.io.dumps import DumpedRow

_BYTES_FOR_A_ROW = 300
"""Besides its text. It also bounds the number of rows, which is what a browser is slow to take in."""


@dataclass
class KeptGroup:
    first: DumpedRow
    prompt: str
    """A hash of its text and its ground truth."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """As the page reads them."""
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
        self._leaving: list[tuple[str, int, str]] = []  # a heap
        self._left = ("", 0)

    def open(self, row: DumpedRow) -> None:
        """``row`` is the first of a group that is wanted."""
        prompt = hashlib.blake2b(f"{row.input}\0{row.truth}".encode(errors="replace"), digest_size=12).hexdigest()
        if (prompt, row.step) > self._left:
            self.groups[row.step, row.group] = group = KeptGroup(row, prompt)
            heapq.heappush(self._leaving, (prompt, row.step, row.group))
            self._spend(group, len(row.input) // 2)

    def add(self, row: DumpedRow) -> None:
        if (group := self.groups.get((row.step, row.group))) is None:
            return
        ext = row.ext or {}
        numbers = {name: ext.get(name) for name in ("weight", "advantage", "tokens", "prefix_tokens", "prefix_chars")}
        kept = {name: value for name, value in {**numbers, "score": row.score}.items() if _is_number(value)}
        kept |= {"uid": row.uid, "episode": len(group.rows) if row.episode is None else row.episode}
        kept["turn_chars"] = turns = ext.get("turn_chars") or None
        own_input = pack(row.input) if row.input != group.first.input else ""
        group.rows.append({**kept, "passed": row.passed, "input": own_input, "output": (output := pack(row.output))})
        self._spend(group, len(own_input) + len(output) + 14 * len(turns or ()) + _BYTES_FOR_A_ROW)

    def _spend(self, group: KeptGroup, size: int) -> None:
        group.size += size
        self._room -= size
        while self._room < 0 and len(self.groups) > 1:
            prompt, step, name = heapq.heappop(self._leaving)
            self._room += self.groups.pop((step, name)).size
            self._left, self.is_whole = (prompt, step), False


def pack(text: str) -> str:
    return base64.b64encode(zlib.compress(text.encode(errors="replace"), 3)).decode()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

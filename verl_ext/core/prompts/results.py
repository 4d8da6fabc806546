"""What is known of each prompt, in a form small enough for millions."""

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

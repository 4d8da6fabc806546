"""Where rows are kept. The step holds only their keys."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from verl_ext.core.records import Advantage


class RowStore(Protocol):
    def advantages(self, keys: Sequence[str]) -> Sequence[Advantage]: ...

    def token_ids(self, keys: Sequence[str]) -> Iterable[list[int]]:
        """Of each row, its prompt and its response."""

    def sizes(self, keys: Sequence[str]) -> Sequence[int]:
        """In bytes."""

    def can_train(self, keys: Sequence[str], fields: Collection[str]) -> bool:
        """Whether these pooled rows hold all that the loss uses of the fresh rows' ``fields``."""

    def unfinished(self) -> Collection[str]:
        """The uids of the requests that may still come back."""

    def clear(self, keys: Iterable[str]) -> None: ...


@dataclass
class StoredRow:
    token_ids: Sequence[int]
    advantage: Advantage
    nbytes: int = 0
    payload: Any = None
    """Whatever the caller trains on."""


@dataclass
class MemoryStore:
    """For tests, benchmarks and forecasts, in which each request comes back within its step."""

    rows: dict[str, StoredRow] = field(default_factory=dict)

    def advantages(self, keys: Sequence[str]) -> list[Advantage]:
        return [self.rows[key].advantage for key in keys]

    def token_ids(self, keys: Sequence[str]) -> list[list[int]]:
        return [list(self.rows[key].token_ids) for key in keys]

    def sizes(self, keys: Sequence[str]) -> list[int]:
        return [self.rows[key].nbytes for key in keys]

    def can_train(self, keys: Sequence[str], fields: Collection[str]) -> bool:
        return all(key in self.rows for key in keys)

    def unfinished(self) -> Collection[str]:
        return ()

    def clear(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self.rows[key]

"""Keeps all sandboxes of a node, in all of its workers, within ``ext.swe.max_node_share`` of its memory and disk.

Each worker lists its sandboxes' use in a file in TMPDIR, and reads those of the others. Where the sum is too large, the
smallest commands that fit go on, and each of the rest stops itself.
"""

import itertools
import os
import secrets
import shutil
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from verl_ext.tasks.swe.failures import NodeFull
from verl_ext.tasks.swe.sandbox import cgroup, scratch

GB = 1 << 30
_KIND = "usage-"
_RECORD = struct.Struct("4q")
_FRESH_SECONDS = 0.05


class Use(NamedTuple):
    memory: int = 0
    disk: int = 0
    is_writing: int = 0
    """Whether the running command has added to ``disk``. Stopping any other would be of no use."""
    lot: int = 0
    """Decides between equals."""


class _Ledger:
    """A slot for each open sandbox of this process. The file exists while there is one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own: dict[int, Use] = {}
        self._others: list[Use] = []
        self._read_at = 0.0
        self.memory, self._scope = 0, ""

    def take_slot(self) -> int:
        with self._lock:
            if not self._own:
                self.memory, self._scope = cgroup.memory_limit()
                self._scratch, self._read_at = scratch.Scratch(_KIND), 0.0
                self._file = os.open(self._scratch.path / f"of-{self._scope}", os.O_WRONLY | os.O_CREAT)
            slot = next(each for each in itertools.count() if each not in self._own)
            self._own[slot] = Use()
            return slot

    def write(self, slot: int, use: Use) -> None:
        with self._lock, suppress(OSError):  # a full disk stops the command anyway
            self._own[slot] = use
            os.pwrite(self._file, _RECORD.pack(*use), slot * _RECORD.size)

    def free(self, slot: int) -> None:
        self.write(slot, Use())
        with self._lock:
            del self._own[slot]
            if not self._own:
                os.close(self._file)
                self._scratch.close()

    def uses(self) -> list[Use]:
        with self._lock:
            if time.monotonic() - self._read_at > _FRESH_SECONDS:
                self._others, self._read_at = list(self._read_others()), time.monotonic()
            return [*self._own.values(), *self._others]

    def _read_others(self) -> Iterator[Use]:
        for path in Path(tempfile.gettempdir()).glob(f"{scratch.PREFIX}{_KIND}*"):
            with suppress(OSError, struct.error, ValueError):  # it is being made or removed, or is another user's
                if path.name != self._scratch.path.name and scratch.is_in_use(path):
                    (file,) = path.glob("of-*")
                    for use in map(Use._make, _RECORD.iter_unpack(file.read_bytes())):
                        # A job with a memory limit of its own shares only the disk.
                        yield use if file.name == f"of-{self._scope}" else use._replace(memory=0)


_ledger = _Ledger()


def _total(what: str) -> int:
    return sum(getattr(use, what) for use in _ledger.uses())


class Claim:
    """One sandbox's part of the node. After ``NodeFull``, close the sandbox."""

    def __init__(self, share: float) -> None:
        self._slot, self._use, self._share = _ledger.take_slot(), Use(lot=secrets.randbits(63)), share
        self._most_memory = int(share * _ledger.memory)

    def close(self) -> None:
        _ledger.free(self._slot)

    def _note(self, **values: int) -> None:
        self._use = self._use._replace(**values)
        _ledger.write(self._slot, self._use)

    @contextmanager
    def command(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._note(memory=0, is_writing=0)

    def is_crowded_with(self, memory: int) -> bool:
        """Note the command's memory, and say whether all commands together have too much."""
        self._note(memory=memory)
        return _total("memory") > self._most_memory

    def check_memory(self) -> None:
        mine = self._use.memory, self._use.lot
        if sum(use.memory for use in _ledger.uses() if (use.memory, use.lot) <= mine) > self._most_memory:
            raise self._too_much("memory", self._most_memory)

    def check_disk(self, size: int) -> None:
        self._note(disk=size, is_writing=self._use.is_writing or size > self._use.disk)
        disk, mine = shutil.disk_usage(tempfile.gettempdir()), (size, self._use.lot)
        if disk.free < min(GB, disk.total // 100):  # so a write may have failed
            raise NodeFull(f"The disk of {tempfile.gettempdir()} is full. Free it, or set TMPDIR to a larger one.")
        kept = sum(use.disk for use in _ledger.uses() if not use.is_writing or (use.disk, use.lot) <= mine)
        if self._use.is_writing and kept > (most := int(self._share * disk.total)):
            raise self._too_much("disk", most)

    def _too_much(self, what: str, most: int) -> NodeFull:
        left = most - getattr(self._use, what)
        self._note(disk=0)  # nobody else need stop for what is about to be removed
        return NodeFull(
            f"The sandboxes of this node need more than {most / GB:.3g} GB of {what}, which is "
            f"ext.swe.max_node_share={self._share:g} of it. Raise that, or run fewer episodes at once.",
            has_room=(lambda: _total(what) <= left / 2) if left > 0 else None,
        )

"""Writes a file so that a reader, or an interrupted run, finds either the earlier one or the whole new one."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

DRAFTS = ".verl-ext-*.tmp"
"""What a killed writer leaves beside its file."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A link is followed, and an earlier file keeps its permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device, which a rename would remove
        with open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    try:
        with open(draft, "xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, pieces: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(each.encode(errors="replace") for each in pieces)

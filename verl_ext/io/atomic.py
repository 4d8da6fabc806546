"""Writes a file so that a reader, or an interrupted run, finds either the earlier one or the whole new one."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

DRAFTS = ".verl-ext-*.tmp"
"""What a killed writer leaves beside its file."""


def write_atomically(path: Path, pieces: Iterable[str]) -> None:
    """A link is followed, and an earlier file keeps its permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device, which a rename would remove
        path.write_bytes("".join(pieces).encode(errors="replace"))
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(DRAFTS.replace("*", uuid.uuid4().hex))
    try:
        with open(draft, "x", encoding="utf-8", errors="replace", newline="") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

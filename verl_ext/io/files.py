"""Orders and opens users' files, and writes pages."""

import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from verl_ext.errors import ExtError
from verl_ext.io.atomic import write_atomically
from verl_ext.io.formats import uncompressed


def natural_order(path: Path) -> list[int | str]:
    """``slurm.jsonl``, ``slurm-2.jsonl``, ``slurm-10.jsonl``."""
    name = uncompressed(path).with_suffix("")
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


@contextmanager
def explaining_errors(path: Path, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise ExtError(f"Can't {verb} {path}: {getattr(error, 'strerror', None) or error}.") from None


def check_page_name(out: Path) -> None:
    """Before the work, and so that a slip in the arguments can't overwrite a log."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise ExtError(f"--out {out} must end in .html.")


def write_text(out: Path, pieces: Iterable[str]) -> None:
    with explaining_errors(out, "write"):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, pieces)

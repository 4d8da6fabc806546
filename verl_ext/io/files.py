"""Finds, orders and opens users' files, and writes pages."""

import glob
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from backports.zstd import ZstdError
from fsspec.implementations.local import LocalFileSystem

from verl_ext.errors import ExtError
from verl_ext.io.atomic import write_atomically


def is_glob(source: str) -> bool:
    return not os.path.lexists(source) and "://" not in source and any(each in source for each in "*?[")


def local_files(source: str) -> list[Path]:
    """Every file that ``source`` names, but for hidden ones inside its folders."""

    def refuse(error: OSError) -> None:
        raise ExtError(f"{error.filename}: {error.strerror}.")

    files: set[Path] = set()
    for name in glob.glob(os.path.expanduser(source), recursive=True) if is_glob(source) else [source]:
        if os.path.isdir(name):
            for folder, folders, names in os.walk(name, onerror=refuse, followlinks=True):
                folders[:] = [each for each in folders if not each.startswith((".", "__"))]
                files.update(Path(folder, each) for each in names if not each.startswith("."))
        elif os.path.lexists(name):
            files.add(Path(name))
    return sorted(files)


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".lz4") else path


def natural_order(path: Path) -> list[int | str]:
    """``slurm.jsonl``, ``slurm-2.jsonl``, ``slurm-10.jsonl``."""
    name = uncompressed(path).with_suffix("")
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def open_bytes(path: Path) -> io.BufferedReader:
    if path.suffix.lower() in (".lz4", ".zip"):  # fsspec would give the raw bytes of one, and a part of the other
        raise ExtError(f"Can't read {path}. Unpack it first.")
    return io.BufferedReader(LocalFileSystem().open(str(path.absolute()), "rb", compression="infer"))


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    file = open_bytes(path)
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


@contextmanager
def explaining_errors(path: Path, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise ExtError(f"Can't {verb} {path}: {getattr(error, 'strerror', None) or error}.") from None


def check_page_name(out: Path) -> None:
    """Before the work, and so that a slip in the arguments can't overwrite a log."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise ExtError(f"--out {out} must end in .html.")


def write_text(out: Path, pieces: Iterable[str]) -> None:
    with explaining_errors(out, "write"):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, pieces)

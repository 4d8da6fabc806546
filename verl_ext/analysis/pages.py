"""Writes a self-contained page."""

from collections.abc import Iterable
from pathlib import Path

from verl_ext.errors import ExtError


def check_name(out: Path) -> None:
    """Before the work, and so that a slip in the arguments can't overwrite a log."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise ExtError(f"--out {out} must end in .html.")


def write_page(out: Path, pieces: Iterable[str]) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with open(out, "w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
    except OSError as error:
        raise ExtError(f"Can't write {out}: {error.strerror}.") from None

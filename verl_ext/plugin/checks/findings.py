"""What a check can find. Each text names the cause and the remedy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Refusal:
    """The job would fail."""

    text: str


@dataclass(frozen=True)
class Caution:
    """The job would run, but perhaps not as it was meant."""

    text: str


@dataclass(frozen=True)
class Need:
    """Something that the job's nodes must have. A login node may lack it and the job still run."""

    kind: Literal["path", "files", "program", "module", "version"]
    """``files`` are named by a glob pattern, and a ``version`` as in ``verl==0.9.1``."""
    names: tuple[str, ...]
    """Any one of them will do."""
    what: str
    remedy: str


Finding = Refusal | Caution | Need

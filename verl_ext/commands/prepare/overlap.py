"""Finds problems that two sources share, whatever instruction surrounds them in either.

A text is cut wherever a sentence may end. Two problems are the same if one is a run of the other's pieces.
"""

import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile

import numpy

_CUT = re.compile(r"""\n|(?<=[.?!:>"])\s|\s(?=[<"])|(?=[A-Z][a-z])|(?=</)|(?<=[a-z][:>])|(?<=[.?])(?=")""")
_DELIMITER = re.compile(r"\$|\\[()\[\]]")
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")
_EDGE = '.?!:"'
_MOST_PIECES = 12
"""Of an instruction on either side. One that the rows have in common may be of any length."""

Fingerprint = tuple[set[int], set[int]]
"""Digests of the whole problem, and of its runs."""


def fingerprints(problems: Sequence[str]) -> Iterator[Fingerprint]:
    """The same for copies that differ in case, spacing, typography or math delimiters."""
    cut = {each: _pieces(each) for each in problems}
    lead = tail = 0
    if len(cut) >= 3:  # what all the problems begin or end with is an instruction
        lead = _shared(cut.values())
        tail = _shared(map(reversed, cut.values()))
    for problem in problems:
        pieces = cut[problem]
        text, cuts = "".join(pieces), list(accumulate(map(len, pieces), initial=0))
        first, last = (lead, len(pieces) - tail) if lead + tail < len(pieces) else (0, len(pieces))
        starts = {*cuts[: _MOST_PIECES + 1], cuts[first]}
        ends = {*cuts[-_MOST_PIECES - 1 :], cuts[last]}
        wholes = {hash(each.strip(_EDGE) or problem) for each in (text, text[cuts[first] : cuts[last]])}
        yield wholes, wholes | {hash(text[start:end].strip(_EDGE)) for start in starts for end in ends if start < end}


def _shared(rows: Iterable[Iterable[str]]) -> int:
    return sum(1 for _ in takewhile(lambda pieces: len(set(pieces)) == 1, zip(*rows, strict=False)))


def _pieces(text: str) -> list[str]:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_AS_TYPED)
    pieces = ("".join(each.lower().split()) for each in _CUT.split(_DELIMITER.sub("", text)))
    return [each for each in pieces if each]


class ProblemSet:
    """Keeps 8 bytes for each run of a distinct problem."""

    def __init__(self, batches: Iterator[Sequence[str]]) -> None:
        self._wholes: set[int] = set()
        self._runs = array("q")
        for batch in batches:
            for wholes, runs in fingerprints(batch):
                if not wholes <= self._wholes:
                    self._wholes |= wholes
                    self._runs.extend(runs)
        numpy.frombuffer(self._runs, dtype="int64").sort()

    def __contains__(self, problem: Fingerprint) -> bool:
        wholes, runs = problem
        return not self._wholes.isdisjoint(runs) or any(self._has_run(each) for each in wholes)

    def _has_run(self, digest: int) -> bool:
        index = bisect_left(self._runs, digest)
        return index < len(self._runs) and self._runs[index] == digest

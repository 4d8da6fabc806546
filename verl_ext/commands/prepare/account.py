"""What ``prepare`` tells the user about the rows that it wrote, changed and left out."""

import re
import textwrap
import time
from collections import Counter
from importlib.util import find_spec
from typing import Any

from verl_ext.io.formats import Row

CHECKED_GOLDS, CHECK_SECONDS = 200, 10
_EXAMPLES, _NAMES = 3, 30
_MIDDLE = re.compile(r"(?<=\A.{1000}).+(?=.{1000}\Z)", re.DOTALL)
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,100}(\.[0-9]{1,100})?")


class Notes:
    """Counts each kind of finding, and keeps the first few places where it was seen."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def add(self, what: str, where: str) -> None:
        self._counts[what] += 1
        if self._counts[what] <= _EXAMPLES:
            self._places.setdefault(what, []).append(where)

    def lines(self) -> list[str]:
        lines = []
        for what, count in self._counts.items():
            lines += [f"{what}: {count:,}", *(f"  {place}" for place in self._places[what])]
            lines += [f"  and {count - _EXAMPLES:,} more"] * (count > _EXAMPLES)
        return lines


class Ledger:
    """Remembers every problem, to find duplicates and conflicts."""

    def __init__(self) -> None:
        self.conflicts: dict[int, str] = {}
        """For each problem with golds that differ in more than spacing, the first two and their places."""
        self._first: dict[int, tuple[str, str, str]] = {}
        self._seen: set[int] = set()

    def is_new(self, problem: str, gold: str, source: str, row: Row) -> bool:
        """Two benchmarks may share a problem, so a duplicate also has the same ``source``."""
        first, file, where = self._first.setdefault(key := hash(problem), (gold, row.file, row.where))
        if first.replace(" ", "") != gold.replace(" ", ""):
            self.conflicts.setdefault(key, f"{first:.80} ({file}, {where}) and {gold:.80} ({row.place})")
        before = len(self._seen)
        self._seen.add(hash((problem, gold, source)))
        return len(self._seen) > before


class GoldCheck:
    """Asks the math reward whether it pays for a gold's own text. A formula takes milliseconds, so few are tried."""

    def __init__(self, check_all: bool) -> None:
        self._check_all = check_all
        self._numbers = self._formulas = 0
        self._counts: Counter[str] = Counter()
        self._places: dict[str, str] = {}

    def add(self, gold: str, row: Row) -> None:
        if _PLAIN_NUMBER.fullmatch(gold):
            self._numbers += 1
            return
        self._formulas += 1
        if gold in self._places or self._check_all or len(self._places) < CHECKED_GOLDS:
            self._counts[gold] += 1
            self._places.setdefault(gold, row.place)

    def lines(self) -> list[str]:
        if not self._formulas:
            return ["Every gold is a plain number, which the math reward can match."] if self._numbers else []
        others = f"the {self._formulas:,} golds that are not plain numbers"
        if find_spec("math_verify") is None:
            return [f"Did not check {others}, because the extra 'math' is not installed."]
        from verl_ext.tasks.math_reward import matches_itself

        checked, failed, examples, deadline = 0, 0, [], None
        for gold, count in self._counts.items():
            try:
                if not matches_itself(gold):
                    failed += count
                    examples.append(f"  {self._places[gold]}: {gold:.80}")
            except RuntimeError as error:
                return [f"Did not check {others}. {error}"]
            checked += count
            deadline = deadline or time.monotonic() + CHECK_SECONDS  # the first gold also starts the grader
            if time.monotonic() > deadline and not self._check_all:
                break
        rest = " --check-all-golds checks the rest." if checked < self._formulas else ""
        verdict = f"Checked {checked:,} of {others}: the math reward can't match {failed:,} against themselves.{rest}"
        return [verdict, *(examples if self._check_all else examples[:_EXAMPLES])]


def listing(title: str, names: list[str]) -> list[str]:
    more = f" and {len(names) - _NAMES:,} more" if len(names) > _NAMES else ""
    return [f"{title}: {', '.join(names[:_NAMES])}{more}."] if names else []


def first_row(record: dict[str, Any]) -> list[str]:
    texts = [(f"First prompt, {each['role']}", each["content"]) for each in record["prompt"]]
    texts += [("First gold", gold)] if (gold := record["reward_model"]["ground_truth"]) else []
    return [f"{title}:\n{textwrap.indent(_MIDDLE.sub(' [...] ', text), '  ')}" for title, text in texts]

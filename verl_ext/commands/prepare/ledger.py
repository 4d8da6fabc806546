"""Remembers every problem and its gold, to find duplicates and conflicts."""

import sqlite3
from collections.abc import Iterator

from verl_ext.io.formats import Row


class Ledger:
    """SQLite holds it in 48 MB of memory, and in a temporary file beyond that, however many rows there are."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._database = sqlite3.connect("")
        self._cursor = self._database.executescript(
            """PRAGMA cache_size = -48000; PRAGMA journal_mode = OFF;
            CREATE TABLE rows (problem, gold, source, file, place, PRIMARY KEY (problem, gold, source)) WITHOUT ROWID"""
        )

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def is_new(self, problem: str, gold: str, source: str, row: Row) -> bool:
        """Two benchmarks may share a problem, so a duplicate also has the same ``source``."""
        values = hash(problem), gold, self._number(source), self._number(row.file), row.where
        return self._cursor.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?)", values).rowcount == 1

    def conflicts(self) -> Iterator[str]:
        """For each problem with golds that differ in more than spacing, the first two and their places."""
        names = list(self._numbers)
        for (problem,) in self._database.execute("SELECT problem FROM rows GROUP BY 1 HAVING count(*) > 1"):
            query = "SELECT gold, file, place FROM rows WHERE problem = ? GROUP BY replace(gold, ' ', '') LIMIT 2"
            if len(golds := self._database.execute(query, [problem]).fetchall()) > 1:
                yield " and ".join(f"{gold:.80} ({names[file]}, {where})" for gold, file, where in golds)

    def close(self) -> None:
        self._database.close()

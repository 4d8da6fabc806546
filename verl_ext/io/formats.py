"""Streams the rows of one file, each with its place in the file.

JSON and CSV are parsed by ``json`` and ``csv``. The readers of pyarrow, pandas and datasets give each column one type,
so they refuse or round a column of answers such as 5, "1/2" and 12345678901234567891.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from verl_ext.errors import ExtError
from verl_ext.io.files import explaining_errors, open_bytes, open_text, uncompressed

JSON, TABLES, ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (*JSON, *TABLES, *ARROW)
DECIMAL_COMMA = re.compile(r"[-\u2212]?\d[\d.\s]*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_NOT_ROWS = 'is neither an array of rows nor a row on each line, as jq -c and to_json(orient="records") write them'

Note = Callable[[str, str], None]
"""Takes something that the user should know, and the place where it was seen."""


@dataclass(slots=True)
class Row:
    where: str
    """Such as "line 3"."""
    values: dict[str, Any]
    """By ``column_key``."""
    problem: str | None = None
    """Why the row could not be read."""
    file: str = ""
    split: str | None = None
    """As its own column gives it, or else its file's name or its dataset."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.where}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def make_row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        return Row(where, {}, f"holds a {type(values).__name__}, where an object with named fields belongs")
    if values and all(isinstance(each, dict) for each in values.values()):
        return Row(where, {}, _NOT_ROWS)
    keyed = dict(zip(map(column_key, values), values.values(), strict=True))
    return Row(where, keyed, "has two fields whose names differ only in case" if len(keyed) < len(values) else None)


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which is what stands for a byte that could not be decoded."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def suffix_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def read_file(path: Path, known_columns: Collection[str], note: Note) -> Iterator[Row]:
    """``known_columns`` tell a table's header from a title above it."""
    if (suffix := suffix_of(path)) not in SUFFIXES:
        raise ExtError(
            f"The name of {path} ends in none of {', '.join(SUFFIXES)}. Rename a text file, unpack an archive, or "
            'save a workbook\'s sheet as "CSV UTF-8".'
        )
    return _arrow(path) if suffix in ARROW else _json(path) if suffix in JSON else _table(path, known_columns, note)


def _arrow(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with explaining_errors(path), open_bytes(path) as file:
            if suffix_of(path) == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(batch_size=256)
            for number, values in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield make_row(f"row {number}", values)
    except pyarrow.ArrowException as error:
        raise ExtError(f"{path}: is not a whole {suffix_of(path)[1:]} file ({error}).") from None


def _lines(path: Path) -> Iterator[str]:
    with explaining_errors(path), open_text(path, "surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if not is_unicode(line):
                raise ExtError(f"{path}, line {number}: is not UTF-8. Save the file as UTF-8.")
            yield line


def _json(path: Path) -> Iterator[Row]:
    """Any of JSON's names is used both for a row on each line and for an array. An array is read whole."""
    first = next((line.strip() for line in _lines(path) if line.strip()), "")
    if first.startswith("["):
        try:
            items = json.loads("".join(_lines(path)))
        except (ValueError, RecursionError) as error:
            raise ExtError(f"{path}: is not JSON ({error}).") from None
        yield from (make_row(f"item {number}", each) for number, each in enumerate(items, start=1))
        return
    if first.endswith(("{", "[", ",")):
        raise ExtError(f"{path} {_NOT_ROWS}.")
    for number, line in enumerate(_lines(path), start=1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined with cat have that mark at each joint
            try:
                yield make_row(f"line {number}", json.loads(line))
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 ", "")
                yield Row(f"line {number}", {}, f"is not JSON ({cause}). It begins {line[:40]!r}")


def read_table(path: Path, known_columns: Collection[str]) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """The delimiter, and the rows that are not empty with their first lines' numbers, from the header on.

    Of the first lines and the usual delimiters, the header is that which gives the most known columns.
    """

    def known(choice: tuple[int, str]) -> int:
        cells = head[choice[0]].split(choice[1])
        return sum(column_key(cell.strip().strip('"')) in known_columns for cell in cells)

    def rows() -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(chain(head[skipped:], rest), delimiter=delimiter, strict=True, skipinitialspace=True)
        line = skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, [cell.strip() for cell in cells]
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ExtError(f"{path}, line {line}: is not CSV ({error}). Check its quotes.") from None

    csv.field_size_limit(1 << 30)
    head = list(islice(rest := _lines(path), 20))
    skipped, delimiter = max(product(range(len(head)), ",;\t|"), key=known, default=(0, ","))
    return delimiter, rows()


def _table(path: Path, known_columns: Collection[str], note: Note) -> Iterator[Row]:
    delimiter, rows = read_table(path, known_columns)
    line, header = next(rows, (1, []))
    names = [column_key(name) or f"column_{number}" for number, name in enumerate(header, start=1)]
    if len(set(names)) < len(names):
        raise ExtError(f"{path}, line {line}: two columns have the same name.")
    for line, cells in rows:
        row = Row(f"line {line}", dict(zip(names, cells + [""] * len(names), strict=False)))
        if all(cell.lstrip("\ufeff").lower() == name.lower() for cell, name in zip(cells, header, strict=False)):
            row.problem = "repeats the header"
        elif any(cells[len(names) :]):
            row.problem = f"has {len(cells)} cells under {len(names)} columns; quote text that holds {delimiter!r}"
        elif _swallows_rows(cells, delimiter):
            if delimiter == "\t":
                row.problem = 'opens a quote that runs into later lines; quote the cell, and write its " as ""'
            else:  # text holds commas and semicolons often enough that this is only a suspicion
                note("Rows in which a stray quote may have joined several lines", f"{path}, {row.where}")
        # Spreadsheets in many countries write 2.5 as 2,5, which would be graded as a list, and 1000 as 1.000.
        for name, cell in row.values.items() if delimiter != "," else ():
            if name in known_columns and DECIMAL_COMMA.fullmatch(cell):
                advice = "write a decimal with a point, a thousand as 1000, and a list as '1, 2'"
                row.problem = f"has {cell!r} in {name}; {advice}"
            elif name in known_columns and delimiter == ";" and _THOUSANDS_POINT.fullmatch(cell):
                note("Numbers whose point was read as a decimal point", f"{path}, {row.where}: {cell}")
        yield row


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a row spans several lines, of which the first would be a whole row by itself, but for its quote."""
    first_line, *more = delimiter.join(cells).split("\n", 1)
    parts = first_line.split(delimiter)
    return bool(more and parts[0] and parts[-1][:1].strip()) and len(parts) == len(cells) > 1

"""Streams the rows of one file, each with its place in the file.

The parsers are ``json``, ``ijson``, ``csv`` and pyarrow's for parquet. pyarrow's and datasets' own JSON and CSV readers
give each column one type, so they refuse or round a column of answers such as 5, "1/2" and 12345678901234567891.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from verl_ext.errors import ExtError

MAX_ROW_CHARACTERS, MAX_DEPTH, MAX_DIGITS = 64_000_000, 100, 4300
TOO_LONG = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters for a row"
_TOO_DEEP = f"is nested over the limit of {MAX_DEPTH} levels"
_TOO_MANY_DIGITS = f"has a number of over {MAX_DIGITS:,} digits"
_NOT_UTF8 = "is not UTF-8. Save the file as UTF-8"

JSON, TABLES, ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
_ADVICE = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), 'is a workbook. Save its sheet as "CSV UTF-8"'),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "is an archive. Unpack it, and name the folder"),
}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_CONTAINERS = frozenset((dict, list))
_DEPTH_STEPS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_HUGE_NUMBER = re.compile(rb"[:,\[]\s*-?[0-9]{%d}" % (MAX_DIGITS + 1))
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)
_THOUSANDS_POINT = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_DECIMAL_COMMA = re.compile(r"[-\u2212]?\d[\d.\s]*,\d+(?:[eE][-+]?\d+)?")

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
    """As its file's name or its dataset gives it."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.where}"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def make_row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        return Row(where, {}, f"holds a {type(values).__name__}, where an object with named fields belongs")
    keyed = dict(zip(map(column_key, values), values.values(), strict=True))
    if len(keyed) < len(values):
        return Row(where, {}, "has two fields whose names differ only in case")
    if _CONTAINERS.isdisjoint(map(type, keyed.values())):
        return Row(where, keyed)
    level: list[Any] = [keyed]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if type(each) is dict else each for each in level)
        if not (level := [each for each in chain.from_iterable(inside) if type(each) in _CONTAINERS]):
            return Row(where, keyed)
    return Row(where, {}, _TOO_DEEP)


def _open_with_arrow(path: Path, mode: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(path)


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    **{".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open},
    **dict.fromkeys((".zst", ".lz4"), _open_with_arrow),
}


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


def _open(path: Path) -> Any:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    file = io.BufferedReader(_open(path))
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def is_unicode(text: str) -> bool:
    """False if it has a lone surrogate, which is what stands for a byte that could not be decoded."""
    return text.isascii() or text.encode(errors="replace").decode() == text


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise ExtError(f"{path}: {str(getattr(error, 'strerror', None) or error).rstrip('.')}.") from None


def read_file(path: Path, known_columns: Collection[str], note: Note) -> Iterator[Row]:
    """``known_columns`` tell a table's header from a title above it, and a row from an object that holds rows."""
    suffix = uncompressed(path).suffix.lower()
    if suffix in _ADVICE:
        raise ExtError(f"{path} {_ADVICE[suffix]}.")
    with _explaining_errors(path):
        if suffix in ARROW:
            yield from _arrow(path, suffix)
            return
        with open_text(path, "surrogateescape") as file:
            start = file.read(1 << 16).lstrip()
        # Any of JSON's names is used for any of its forms.
        first_line = start.partition("\n")[0].rstrip()
        if suffix in TABLES or (suffix not in JSON and not start.startswith(("{", "["))):
            yield from _table(path, known_columns, note)
        elif start.startswith("[") or first_line.endswith(("{", "[", ",") if suffix == ".json" else ("{", "[")):
            yield from _unwrapped(_json_values(path), path, known_columns, note)
        else:
            yield from _unwrapped(_json_lines(path), path, known_columns, note)


def _arrow(path: Path, suffix: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with _open(path) as file:
            if suffix == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(batch_size=256)
            for number, values in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
                yield make_row(f"row {number}", values)
    except pyarrow.ArrowException as error:
        raise ExtError(f"{path}: is not a whole {suffix[1:]} file ({error}).") from None


def json_lines(path: Path) -> Iterator[Row]:
    with _explaining_errors(path):
        yield from (_as_row(*each) for each in _json_lines(path))


def _as_row(where: str, value: Any) -> Row:
    return Row(where, {}, str(value)) if isinstance(value, ValueError) else make_row(where, value)


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, and its value or the ValueError that says why it has none."""
    with open_text(path, "surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                yield f"line {number}", ValueError(f"{TOO_LONG}. Put each row on a line of its own")
                while line and not line.endswith("\n"):
                    line = file.readline(1 << 20)
            elif not line.isspace():
                yield f"line {number}", _parsed(line)


def _parsed(line: str) -> Any:
    try:
        # Files that were joined with cat have a byte-order mark at each joint.
        return json.loads(line.lstrip("\ufeff")) if is_unicode(line) else ValueError(_NOT_UTF8)
    except json.JSONDecodeError as error:
        near = line[max(error.pos - 20, 0) : error.pos + 20].strip()
        return ValueError(f"is not JSON ({error.msg}, column {error.pos + 1}, near {near!r})")
    except RecursionError:
        return ValueError(_TOO_DEEP)
    except ValueError:
        return ValueError(_TOO_MANY_DIGITS)


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """The items of an array, or objects that span lines. ``ijson.items`` would take quadratic memory in the depth."""
    import ijson

    number, depth, length, recent = 0, 0, 0, b""

    def read(size: int) -> bytes:
        nonlocal length, recent
        if (length := length + size) > MAX_ROW_CHARACTERS:
            raise ValueError(f"{TOO_LONG}. Save the rows as one array, or one on each line")
        chunk = file.read(size).encode()
        recent = recent[-2 * MAX_DIGITS :] + chunk.translate(_ZEROED)
        if b"0" * MAX_DIGITS in recent and _HUGE_NUMBER.search(recent):  # ijson would fail with a SystemError
            raise ValueError(_TOO_MANY_DIGITS)
        return chunk

    builder = ijson.ObjectBuilder()
    with open_text(path, "surrogateescape") as file:
        try:
            for event, value in ijson.basic_parse(SimpleNamespace(read=read), multiple_values=True):
                if not depth and event in ("start_array", "end_array"):
                    continue
                builder.event(event, value)
                depth += _DEPTH_STEPS.get(event, 0)
                if depth > MAX_DEPTH:
                    raise ValueError(_TOO_DEEP)
                if not depth:
                    number += 1
                    yield f"item {number}", builder.value
                    builder, length = ijson.ObjectBuilder(), 0
        except UnicodeError:
            raise ExtError(f"{path}, at or after item {number + 1}: {_NOT_UTF8}.") from None
        except ijson.JSONError as error:
            cause = " Near: ".join(" ".join(line.split()) for line in str(error).splitlines()[:2])
            raise ExtError(f"{path}, after item {number}: is not JSON ({cause}).") from None
        except (ValueError, ArithmeticError) as error:
            raise ExtError(f"{path}, at or after item {number + 1}: {error}.") from None


def _unwrapped(values: Iterator[tuple[str, Any]], path: Path, known: Collection[str], note: Note) -> Iterator[Row]:
    """A file's only object may hold the rows: in a list under some name, by their ids, or as pandas' columns."""
    head = list(islice(values, 2))
    rows: Iterable[tuple[str, Any]] = chain(head, values)
    if len(head) == 1 and isinstance(whole := head[0][1], dict):
        is_named = any(column_key(name) in known for name in whole)
        lists = [name for name, each in whole.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
        lists = [name for name in lists if any(column_key(key) in known for key in whole[name][0])]
        if whole and all(isinstance(each, dict) for each in whole.values()):
            if is_named:
                keys = dict.fromkeys(chain.from_iterable(whole.values()))
                whole = {key: {name: column.get(key) for name, column in whole.items()} for key in keys}
            rows = ((f"item {key!r}", each) for key, each in whole.items())
        elif lists and not is_named:
            # Several lists are a dataset's splits.
            items = (
                (name, number, {"split": name, **each} if len(lists) > 1 and isinstance(each, dict) else each)
                for name in lists
                for number, each in enumerate(whole[name], start=1)
            )
            rows = ((f"item {number} of {name!r}", each) for name, number, each in items)
            if beside := [name for name in whole if name not in lists]:
                note("Files with fields beside their rows, which were not read", f"{path}: {', '.join(beside)}")
    return (_as_row(*each) for each in rows)


def _table(path: Path, known_columns: Collection[str], note: Note) -> Iterator[Row]:
    line, length = 1, 0

    def lines() -> Iterator[str]:
        nonlocal length
        for number, text in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            if (length := length + len(text)) > MAX_ROW_CHARACTERS:
                raise ExtError(f"{path}, line {line}: {TOO_LONG}. Check its quotes.")
            if not (text.isascii() or is_unicode(text)):
                raise ExtError(f"{path}, line {number}: {_NOT_UTF8}.")
            yield text

    csv.field_size_limit(1 << 30)
    with open_text(path, "surrogateescape") as file:
        head = list(islice(rest := lines(), _HEADER_SEARCH_LINES))
        skipped, delimiter = _find_header(head, known_columns)
        records = csv.reader(chain(head[skipped:], rest), delimiter=delimiter, strict=True, skipinitialspace=True)
        line = skipped + 1
        try:
            header = [column_key(name) for name in next(records, None) or [""]]
            names = [name or f"column_{number}" for number, name in enumerate(header, start=1)]
            if len(set(names)) < len(names):
                raise ExtError(f"{path}, line {line}: two columns have the same name.")
            line = skipped + records.line_num + 1
            for cells in records:
                where, start = f"line {line}", line
                line, length = skipped + records.line_num + 1, 0
                texts = list(map(str.strip, cells))
                if not any(texts):
                    continue
                texts += [""] * (len(names) - len(texts))
                problem = _table_problem(header, texts, delimiter, known_columns)
                for name, text in zip(names, texts, strict=False) if delimiter == ";" else ():
                    if name in known_columns and _THOUSANDS_POINT.fullmatch(text):
                        note("Numbers whose point was read as a decimal point", f"{path}, {where}: {text}")
                if line > start + 1 and _swallows_rows(cells, delimiter):
                    # Text holds commas and semicolons often enough that there this is only a suspicion.
                    if delimiter == "\t":
                        problem = f'opens a quote that runs to line {line - 1}; quote the cell, and write its " as ""'
                    else:
                        note("Rows in which a stray quote may have joined several lines", f"{path}, {where}")
                yield Row(where, {} if problem else dict(zip(names, texts, strict=False)), problem)
        except csv.Error as error:
            raise ExtError(f"{path}, line {line}: is not CSV ({error}). Check its quotes.") from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the first line of a record would be a whole row by itself, but for its quote."""
    first_line = delimiter.join(cells).partition("\n")[0].split(delimiter)
    return len(first_line) == len(cells) > 1 and first_line[0] != "" and bool(first_line[-1][:1].strip())


def _table_problem(header: list[str], cells: list[str], delimiter: str, known_columns: Collection[str]) -> str | None:
    if len(cells[0]) < 100 and column_key(cells[0]) == header[0] and list(map(column_key.__wrapped__, cells)) == header:
        return "repeats the header"
    if cells[0] == "```":
        return "is a Markdown code fence. Delete it"
    if any(cells[len(header) :]):
        return f"has {len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}"
    # Spreadsheets in many countries write 2.5 as 2,5, which would be graded as a list, and 1.125 as 1,125.
    for name, cell in zip(header, cells, strict=False) if delimiter != "," else ():
        if name in known_columns and _DECIMAL_COMMA.fullmatch(cell):
            return f"has {cell!r} in {name}; write a decimal with a point, a thousand as 1000, and a list as '1, 2'"
    return None


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The first line and delimiter that give the most known column names."""

    def known(choice: tuple[int, str]) -> int:
        cells = next(csv.reader([lines[choice[0]][: 1 << 16]], delimiter=choice[1], skipinitialspace=True), [])
        return sum(column_key(cell) in known_columns for cell in cells)

    return max(((n, delimiter) for n in range(len(lines)) for delimiter in _DELIMITERS), key=known, default=(0, ","))

"""Streams rows from a local file or a Hugging Face dataset."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from verl_ext.errors import ExtError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,\d+")


@dataclass(frozen=True)
class Row:
    where: str
    """Such as "line 3"."""
    values: dict[str, Any]
    """By ``column_key``."""
    problem: str | None = None
    """Why the row could not be read."""


def column_key(name: str) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _row(where: str, values: Any) -> Row:
    if not isinstance(values, dict):
        return Row(where, {}, f"holds a {type(values).__name__}, where an object with named fields belongs")
    keyed = {column_key(name): value for name, value in values.items()}
    return Row(where, keyed, None if len(keyed) == len(values) else "has two fields whose names differ only in case")


def read_rows(source: str, known_columns: Collection[str], split: str | None, subset: str | None) -> Iterator[Row]:
    """``known_columns`` tell a CSV file's header from a title above it."""
    path = Path(source)
    readers: dict[str, Callable[[Path], Iterator[Row]]] = {
        ".parquet": _parquet,
        **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
        **dict.fromkeys((".csv", ".tsv"), lambda path: _csv(path, known_columns)),
    }
    reader = readers.get(path.suffix.lower())
    if path.is_file() and reader is None:
        raise ExtError(f"{source}: can't tell the format. Name the file {', '.join(readers)}.")
    if reader is None or path.is_dir():
        yield from _dataset(source, split, subset)
        return
    with _explaining_errors(path):
        yield from reader(path)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExtError(f"{path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise ExtError(f"{path}, line {_undecodable_line(path)}: is not UTF-8. Save the file as UTF-8.") from None


def open_text(path: Path) -> IO[str]:
    with open(path, "rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return open(path, encoding="utf-16" if is_utf16 else "utf-8-sig")


def _undecodable_line(path: Path) -> int:
    with open(path, "rb") as file:
        return next((n for n, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line), 1)


def json_lines(path: Path) -> Iterator[Row]:
    with _explaining_errors(path), open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                try:
                    yield _row(f"line {number}", json.loads(line))
                except json.JSONDecodeError as error:
                    yield Row(f"line {number}", {}, f"is not JSON ({error.msg}, column {error.colno})")


def _json(path: Path) -> Iterator[Row]:
    """Either name is used for either form: an object on each line, or one array of them."""
    import ijson

    with open_text(path) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if not start.startswith("["):
            if start.partition("\n")[0].strip() == "{":
                raise ExtError(f"{path}, line 1: an object spans several lines. Use one for each line, or an array.")
            yield from json_lines(path)
            return
        number = 0
        try:
            for number, item in enumerate(ijson.items(_Utf8(file), "item"), start=1):
                yield _row(f"item {number}", item)
        except ijson.JSONError as error:
            raise ExtError(f"{path}, after item {number}: is not JSON ({str(error).splitlines()[0]}).") from None


class _Utf8:
    def __init__(self, file: IO[str]) -> None:
        self.read = lambda size: file.read(size).encode()


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20).iter_batches(batch_size=256)
        for number, values in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
            yield _row(f"row {number}", values)
    except pyarrow.ArrowInvalid as error:
        raise ExtError(f"{path}: is not a whole parquet file ({error}).") from None


def _csv(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(1 << 30)
    with open_text(path) as file:
        head = list(islice(file, _HEADER_SEARCH_LINES))
        skipped, delimiter = _find_header(head, known_columns)
        records = csv.reader(chain(head[skipped:], file), delimiter=delimiter, strict=True, skipinitialspace=True)
        line = skipped + 1
        try:
            names = [column_key(name) for name in next(records, [])]
            if len(set(filter(None, names))) < len(list(filter(None, names))):
                raise ExtError(f"{path}, line {line}: two columns have the same name.")
            line += 1
            for cells in records:
                if any(cell.strip() for cell in cells):
                    yield _csv_row(f"line {line}", names, cells, delimiter, known_columns)
                line = skipped + records.line_num + 1
        except csv.Error as error:
            raise ExtError(f"{path}, line {line}: is not CSV ({error}). Check its quotes.") from None


def _csv_row(where: str, names: list[str], cells: list[str], delimiter: str, known_columns: Collection[str]) -> Row:
    if [column_key(cell) for cell in cells] == names:
        return Row(where, {}, "repeats the header")
    if any(cell.strip() for cell in cells[len(names) :]):
        return Row(where, {}, f"has {len(cells)} cells under {len(names)} columns; quote text that holds {delimiter!r}")
    values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    # Spreadsheets that save with semicolons write 2.5 as 2,5, which would be graded as a list of two numbers.
    for name, cell in values.items():
        if delimiter == ";" and name in known_columns and _DECIMAL_COMMA.fullmatch(cell.strip()):
            return Row(where, {}, f"has {cell!r} in {name}; write a decimal with a point, and a list as '1, 2'")
    return Row(where, values)


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The first line and delimiter that give the most known column names."""

    def known(choice: tuple[int, str]) -> int:
        cells = next(csv.reader(io.StringIO(lines[choice[0]]), delimiter=choice[1], skipinitialspace=True), [])
        return sum(column_key(cell) in known_columns for cell in cells)

    return max(((n, delimiter) for n in range(len(lines)) for delimiter in _DELIMITERS), key=known, default=(0, ","))


def _dataset(name: str, split: str | None, subset: str | None) -> Iterator[Row]:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, streaming=True)
        if split is None and len(splits) == 1:
            (split,) = splits
        if split not in splits:
            raise ExtError(f"{name} has the splits {', '.join(splits)}. Choose one with --split.")
        for number, values in enumerate(splits[split].decode(False), start=1):
            yield _row(f"row {number}", values)
    except ExtError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise ExtError(f"Can't read {name} as a dataset, and it is not a file: {error}") from None

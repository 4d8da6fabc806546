"""Writes rows in verl's dataset format, all of them or none."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_ext.errors import ExtError

MAX_COLUMNS = 1000
_SOURCE_KEY = b"verl_ext.source"
_TEXT = pyarrow.string()


def _mark(source: str) -> bytes:
    return hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest().encode()


def was_made_from(path: Path, source: str) -> bool:
    try:
        return (pyarrow.parquet.read_schema(path).metadata or {}).get(_SOURCE_KEY) == _mark(source)
    except (OSError, pyarrow.ArrowException):
        return False


def write(batches: Iterable[list[dict[str, Any]]], out: Path, source: str) -> None:
    """A parquet file has one schema, so a column that first appears in a later batch starts another part."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".prepare-", dir=out.parent) as folder:
            parts: list[Path] = []
            for schema, tables in groupby(_tables(batches, source), key=lambda table: table.schema):
                parts.append(Path(folder, f"{len(parts)}.tmp"))
                _write_tables(tables, schema, parts[-1])
            if not parts:
                raise ExtError(f"{source} has no rows to write.")
            if len(parts) > 1:
                whole = Path(folder, "whole.tmp")
                _write_tables((table for part in parts for table in _widened(part, schema)), schema, whole)
                parts = [whole]
            parts[0].replace(out)
    except OSError as error:
        raise ExtError(f"Can't write {out}: {error.strerror or error}.") from None


def _tables(batches: Iterable[list[dict[str, Any]]], source: str) -> Iterator[pyarrow.Table]:
    extra = {"index": pyarrow.int64()}
    for batch in batches:
        extra |= {name: _TEXT for record in batch for name in record["extra_info"] if name not in extra}
        if len(extra) > MAX_COLUMNS:
            raise ExtError(f"{source} is over the limit of {MAX_COLUMNS:,} columns. Nothing was written.")
        columns = {
            "data_source": _TEXT,
            "prompt": pyarrow.list_(pyarrow.struct({"role": _TEXT, "content": _TEXT})),
            "reward_model": pyarrow.struct({"style": _TEXT, "ground_truth": _TEXT}),
            "extra_info": pyarrow.struct(extra),
            **({"agent_name": _TEXT} if "agent_name" in batch[0] else {}),
        }
        yield pyarrow.Table.from_pylist(batch, pyarrow.schema(columns, {_SOURCE_KEY: _mark(source)}))


def _write_tables(tables: Iterable[pyarrow.Table], schema: pyarrow.Schema, path: Path) -> None:
    with open(path, "wb") as file, pyarrow.parquet.ParquetWriter(file, schema, write_statistics=False) as writer:
        for table in tables:
            writer.write_table(table)


def _widened(part: Path, schema: pyarrow.Schema) -> Iterator[pyarrow.Table]:
    with open(part, "rb") as file:
        reader = pyarrow.parquet.ParquetFile(file)
        for group in range(reader.num_row_groups):
            yield pyarrow.Table.from_pylist(reader.read_row_group(group).to_pylist(), schema)
    part.unlink()

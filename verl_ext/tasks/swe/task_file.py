"""Reads the tasks of a parquet file from ``verl-ext prepare``, and writes some of them to another."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet

from verl_ext.errors import ExtError


class TaskFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ExtError(f"{path} is not a file.")
        try:
            self._table = pyarrow.parquet.ParquetFile(path).read()
        except (OSError, pyarrow.ArrowException) as error:
            raise ExtError(f"{path} is not a parquet file; verl-ext prepare makes one. ({error})") from None
        infos = self._table["extra_info"].to_pylist() if "extra_info" in self._table.column_names else []
        self.tasks: dict[int, str] = {
            row: info["swe"] for row, info in enumerate(infos) if isinstance(info, dict) and info.get("swe")
        }
        """The stored tasks, by their rows, counted from 0."""
        if not self.tasks:
            raise ExtError(f"{path} has no SWE task. Give verl-ext prepare rows that have a problem_statement.")

    def write(self, rows: Sequence[int], path: Path) -> None:
        partial = path.with_name(f".{path.name}.partial")
        try:
            pyarrow.parquet.write_table(self._table.take(rows), partial)
            partial.replace(path)
        except OSError as error:
            raise ExtError(f"Can't write {path}: {error}") from None

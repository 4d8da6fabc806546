"""Writes rows in verl's dataset format, all of them or none."""

import pickle
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from verl_ext.errors import ExtError
from verl_ext.io.atomic import replacing
from verl_ext.io.files import explaining_errors

MAX_COLUMNS = 1000
_TEXT = pyarrow.string()
_COLUMNS = {
    "data_source": _TEXT,
    "prompt": pyarrow.list_(pyarrow.struct({"role": _TEXT, "content": _TEXT})),
    "reward_model": pyarrow.struct({"style": _TEXT, "ground_truth": _TEXT}),
}


def write(batches: Iterable[list[dict[str, Any]]], out: Path, source: str) -> None:
    """A parquet file has one schema, and any row may add a field to it, so the rows wait in a temporary file."""
    extra, count = {"index": pyarrow.int64()}, 0
    with explaining_errors(out, "write"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out.parent) as spool:
            for batch in batches:
                extra |= {name: _TEXT for record in batch for name in record["extra_info"] if name not in extra}
                if len(extra) > MAX_COLUMNS:
                    raise ExtError(f"{source} is over the limit of {MAX_COLUMNS:,} columns. Nothing was written.")
                pickle.dump(batch, spool)
                count += 1
            if not count:
                raise ExtError(f"{source} has no rows to write.")
            agent = {"agent_name": _TEXT} if "agent_name" in batch[0] else {}
            schema = pyarrow.schema({**_COLUMNS, "extra_info": pyarrow.struct(extra), **agent})
            spool.seek(0)
            with replacing(out) as file, pyarrow.parquet.ParquetWriter(file, schema, write_statistics=False) as writer:
                for _ in range(count):
                    writer.write_table(pyarrow.Table.from_pylist(pickle.load(spool), schema))

"""Writes rows in verl's dataset format, all of them or none."""

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from tqdm import tqdm

from verl_ext.data import math_rows, swe_rows
from verl_ext.data.readers import Row, column_key, read_rows
from verl_ext.errors import ExtError
from verl_ext.tasks.swe import SWE_AGENT_NAME

_BATCH_ROWS, _BATCH_CHARACTERS = 2048, 16 << 20


@dataclass(frozen=True)
class Options:
    source: str
    out: Path
    name: str | None = None
    split: str | None = None
    subset: str | None = None
    problem_column: str | None = None
    answer_column: str | None = None
    instruction: str | None = None
    overlap_with: Sequence[str] = field(default_factory=tuple)
    keep_duplicates: bool = False
    skip_bad_rows: bool = False


def prepare(options: Options) -> str:
    """Returns a report that accounts for every row."""
    if options.out.resolve() == Path(options.source).resolve():
        raise ExtError(f"--out {options.out} is the input file. Name another.")
    others = {other: _problems_in(other) for other in options.overlap_with}
    counts: Counter = Counter()
    _write(_records(options, others, counts), options)
    lines = [f"Wrote {counts['written']:,} rows to {options.out}."]
    lines += [f"Left out {counts[kind]:,} {kind}." for kind in ("duplicates", "bad rows") if counts[kind]]
    lines += [f"{counts['in', other]:,} of them are also in {other}." for other in others]
    return "\n".join(lines)


def _rows(source: str, options: Options | None = None) -> Iterator[Row]:
    chosen = [options.problem_column, options.answer_column] if options else []
    known = {*math_rows.PROBLEM_COLUMNS, *math_rows.ANSWER_COLUMNS, *map(column_key, filter(None, chosen))}
    rows = read_rows(source, known, options and options.split, options and options.subset)  # type: ignore[arg-type]
    return iter(tqdm(rows, desc=Path(source).name, unit=" rows", delay=2, mininterval=1, leave=False))


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def _loose_digest(problem: str) -> int:
    """The same for copies that differ in case, spacing or math delimiters."""
    return _digest(re.sub(r"\s+|\$|\\[()\[\]]", "", problem.lower()))


def _problems_in(source: str) -> set[int]:
    digests = set()
    for row in _rows(source):
        try:
            if row.problem:
                raise ValueError(row.problem)
            digests.add(_loose_digest(math_rows.find_problem(row.values).removesuffix(swe_rows.INSTRUCTION)))
        except ValueError as error:
            raise ExtError(f"{source}, {row.where}: {error}.") from None
    return digests


def _convert(row: Row, options: Options) -> tuple[str, str, str | None]:
    """The problem, its answer, and the JSON of its task if it is one for the SWE agent."""
    if row.problem:
        raise ValueError(row.problem)
    if swe_rows.PROBLEM_COLUMN in row.values and not options.problem_column:
        return swe_rows.find_statement(row.values), "", swe_rows.find_task(row.values).model_dump_json()
    columns = [name and column_key(name) for name in (options.problem_column, options.answer_column)]
    return math_rows.find_problem(row.values, columns[0]), math_rows.find_answer(row.values, columns[1]), None


def _records(options: Options, others: dict[str, set[int]], counts: Counter) -> Iterator[dict[str, Any]]:
    seen: set[int] = set()
    source = Path(options.source)
    name = options.name or (source.stem if source.is_file() else source.name)
    for row in _rows(options.source, options):
        try:
            problem, answer, task = _convert(row, options)
            digest = _digest(f"{problem}\0{answer}\0{task}")
        except ValueError as error:
            message = f"{options.source}, {row.where}: {error}."
            if not options.skip_bad_rows:
                raise ExtError(f"{message} Nothing was written. To leave such rows out, add --skip-bad-rows.") from None
            tqdm.write(message, file=sys.stderr)
            counts["bad rows"] += 1
            continue
        if not options.keep_duplicates:
            if digest in seen:
                counts["duplicates"] += 1
                continue
            seen.add(digest)
        counts.update(("in", other) for other, digests in others.items() if _loose_digest(problem) in digests)
        default = swe_rows.INSTRUCTION if task else math_rows.INSTRUCTION
        instruction = default if options.instruction is None else options.instruction
        yield {
            "data_source": name,
            "prompt": [{"role": "user", "content": f"{problem}\n\n{instruction}".strip()}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": counts["written"], **({"swe": task} if task else {})},
            **({"agent_name": SWE_AGENT_NAME} if task else {}),
        }
        counts["written"] += 1


def _batches(records: Iterator[dict[str, Any]]) -> Iterator[pyarrow.Table]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record["prompt"][0]["content"]) + len(record["extra_info"].get("swe", ""))
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield pyarrow.Table.from_pylist(batch)
            batch, size = [], 0
    if batch:
        yield pyarrow.Table.from_pylist(batch)


def _of_one_kind(records: Iterator[dict[str, Any]], source: str) -> Iterator[dict[str, Any]]:
    kinds = set()
    for record in records:
        kinds.add(record.get("agent_name"))
        if len(kinds) > 1:
            raise ExtError(f"{source} mixes math problems and software tasks. Put them in separate files.")
        yield record


def _write(records: Iterator[dict[str, Any]], options: Options) -> None:
    batches = _batches(_of_one_kind(records, options.source))
    if (first := next(batches, None)) is None:
        raise ExtError(f"{options.source} has no rows to write.")
    draft = options.out.with_name(f".{options.out.name}.{os.getpid()}.tmp")
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with pyarrow.parquet.ParquetWriter(draft, first.schema) as writer:
                for batch in chain([first], batches):
                    writer.write_table(batch)
            draft.replace(options.out)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ExtError(f"Can't write {options.out}: {error.strerror or error}.") from None

"""What a data file holds, as far as ``verl-ext check`` cares."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ijson
import pyarrow
import pyarrow.parquet

from verl_ext.errors import ExtError
from verl_ext.tasks.swe import SWE_AGENT_NAME

SUFFIXES = (".parquet", ".json", ".jsonl")


@dataclass
class DataSummary:
    rows: int = 0
    columns: list[str] = field(default_factory=list)
    agents: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    """Of the rows that a reward manager grades."""
    lacking: dict[str, int] = field(default_factory=dict)
    """Field -> the first row, counted from 1, that needs it and lacks it."""
    task_kinds: set[tuple[bool, bool]] = field(default_factory=set)
    """Whether a software task has an image, and whether it has a repository."""


def summarise_file(path: str, prompt_key: str, default_agent: str, graded_agents: Sequence[str]) -> DataSummary:
    """``graded_agents`` are the loops whose rows must have what verl's reward managers read."""
    summary = DataSummary()
    wanted = (prompt_key, "agent_name", "data_source", "reward_model.ground_truth", "extra_info.swe")
    read = _parquet_rows if path.endswith(".parquet") else _json_rows
    try:
        for row in read(path, wanted, summary.columns):
            summary.rows += 1
            agent = str(row.get("agent_name", default_agent))
            summary.agents.add(agent)
            present = {prompt_key: _is_chat(row.get(prompt_key))}
            if agent in graded_agents:
                reward = row.get("reward_model")
                present["reward_model.ground_truth"] = isinstance(reward, Mapping) and "ground_truth" in reward
                present["data_source"] = "data_source" in row
                summary.sources.update([str(row["data_source"])] if "data_source" in row else [])
            if agent == SWE_AGENT_NAME:
                task = _task(row)
                present["extra_info.swe"] = bool(task)
                summary.task_kinds.update([(bool(task.get("image")), bool(task.get("repo")))] if task else [])
            for name, is_present in present.items():
                if not is_present:
                    summary.lacking.setdefault(name, summary.rows)
    except (OSError, ValueError, pyarrow.ArrowException, ijson.JSONError) as error:
        raise ExtError(str(error).partition("\n")[0].rstrip(".")) from None
    return summary


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(isinstance(each, Mapping) and "role" in each for each in prompt)


def _task(row: Mapping[str, Any]) -> dict[str, Any]:
    try:
        task = json.loads(row["extra_info"]["swe"])
    except (KeyError, TypeError, ValueError):
        return {}
    return task if isinstance(task, dict) else {}


def _parquet_rows(path: str, wanted: Sequence[str], columns: list[str]) -> Iterator[dict[str, Any]]:
    """Only the wanted fields are read, and of a chat only its roles, so that a file's images and texts cost nothing."""
    with pyarrow.parquet.ParquetFile(path) as file:
        columns += file.schema_arrow.names
        leaves = [file.schema.column(index).path for index in range(len(file.schema))]
        selected = []
        for name in wanted:
            inside = [leaf for leaf in leaves if leaf == name or leaf.startswith(f"{name}.")]
            top = name.partition(".")[0]
            selected += [leaf for leaf in inside if leaf.endswith(".role")] or inside or [top] * (top in leaves)
        encoded = [column.name for column in file.schema_arrow if _holds_json(column.type)]
        for batch in file.iter_batches(batch_size=512, columns=selected or columns[:1]):
            for row in batch.to_pylist():
                yield {**row, **{name: _decoded(row[name]) for name in encoded if row.get(name)}}


def _holds_json(kind: pyarrow.DataType) -> bool:
    """The datasets library can store records whose fields vary as JSON text, which it decodes as it loads."""
    return getattr(getattr(kind, "value_type", kind), "extension_name", None) == "arrow.json"


def _decoded(value: str | list[str]) -> Any:
    return [json.loads(each) for each in value] if isinstance(value, list) else json.loads(value)


def _json_rows(path: str, wanted: Sequence[str], columns: list[str]) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as file:
        start = file.read(4096)
        text = start.removeprefix(b"\xef\xbb\xbf")
        if not text.strip():
            return
        file.seek(len(start) - len(text))
        for row in ijson.items(file, "item" if text.lstrip().startswith(b"[") else "", multiple_values=True):
            if not isinstance(row, dict):
                raise ValueError("a row is not a JSON object")
            columns += [name for name in row if name not in columns]
            yield row

"""What a data file holds, as far as ``verl-ext check`` cares."""

import glob
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow.parquet

from verl_ext.errors import ExtError
from verl_ext.tasks.swe import SWE_AGENT_NAME

SUFFIXES = (".parquet", ".json", ".jsonl")


@dataclass
class DataSummary:
    rows: int = 0
    columns: list[str] = field(default_factory=list)
    sources: set[str] = field(default_factory=set)
    """Of the rows that a reward manager grades."""
    lacking: dict[str, int] = field(default_factory=dict)
    """Field -> the first row, counted from 1, that needs it and lacks it."""
    task_kinds: set[tuple[bool, bool]] = field(default_factory=set)
    """Whether a software task has an image, and whether it has a repository."""


def summarise_file(path: str, prompt_key: str, default_agent: str, graded_agents: Sequence[str]) -> DataSummary:
    """``graded_agents`` are the loops whose rows must have what verl's reward managers read."""
    summary = DataSummary()
    wanted = (prompt_key, "agent_name", "data_source", "reward_model", "extra_info")
    try:
        for row in _rows(path, wanted, summary.columns):
            summary.rows += 1
            agent = str(row.get("agent_name") or default_agent)
            present = {prompt_key: _is_chat(row.get(prompt_key))}
            if agent in graded_agents:
                reward = row.get("reward_model")
                present["reward_model.ground_truth"] = isinstance(reward, Mapping) and "ground_truth" in reward
                present["data_source"] = row.get("data_source") is not None
                summary.sources.update([str(row["data_source"])] if present["data_source"] else [])
            if agent == SWE_AGENT_NAME:
                task = _task(row)
                present["extra_info.swe"] = bool(task)
                summary.task_kinds.update([(bool(task.get("image")), bool(task.get("repo")))] if task else [])
            for name, is_present in present.items():
                if not is_present:
                    summary.lacking.setdefault(name, summary.rows)
    except Exception as error:  # the library passes on whatever its parsers raise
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


def _rows(path: str, wanted: Collection[str], columns: list[str]) -> Iterator[dict[str, Any]]:
    """As verl's dataset reads them. Of a parquet file only ``wanted`` is read, so that its images cost nothing."""
    from datasets import Dataset

    if path.endswith(".parquet"):
        columns += pyarrow.parquet.read_schema(path).names
        selected = [name for name in columns if name in wanted] or columns[:1]
        stream = Dataset.from_parquet(glob.escape(path), columns=selected, streaming=True)
    elif os.path.getsize(path):
        stream = Dataset.from_json(glob.escape(path), streaming=True)
    else:
        return
    for batch in stream.with_format("python").iter(1024):
        columns += [name for name in batch if name not in columns]
        yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

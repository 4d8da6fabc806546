"""A name for a prompt that lasts across epochs, resumes and runs."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from verl_ext.core.records import PromptKey


def prompt_key(row: Mapping[str, Any]) -> PromptKey:
    """A hash of what a dataset's row asks, and of what grades it.

    verl's ``uid`` is new at each dispatch, and its ``index`` is 0 by default and moves when a file is prepared again,
    so neither is part of it. Nor is any other column, so a dataset may gain or lose one.
    """
    extra_info = {name: value for name, value in (row.get("extra_info") or {}).items() if name != "index"}
    content = [row.get("data_source"), row.get("raw_prompt"), row.get("reward_model"), extra_info]
    return PromptKey(hashlib.sha256(json.dumps(_plain(content), sort_keys=True).encode()).hexdigest()[:32])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):  # parquet gives each row the fields of all the others, as nulls
        return {str(name): _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, bytes) or hasattr(value, "tobytes"):  # an image
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return value if isinstance(value, str | int | float | None) else str(value)

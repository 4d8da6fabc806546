"""Fits the prompts that waited in a checkpoint to a dataset that has gained or lost columns since."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from verl_ext.core.prompts.keys import prompt_key
from verl_ext.core.records import Prompt, PromptKey

logger = logging.getLogger(__name__)


def columns_of(dataset: Any) -> list[str]:
    return sorted(dataset[0])


def refit(prompts: Mapping[str, Prompt], before: Collection[str] | None, dataset: Any) -> dict[str, Prompt]:
    """All prompts of a batch need the same columns. One that can't be given a new column is left out.

    ``before`` are the dataset's columns at the time of the checkpoint, if it recorded them.
    """
    if not prompts:
        return {}
    now = set(columns_of(dataset))
    before = set(before or next(iter(prompts.values())).row) - {"uid"}
    lost, gained = before - now, now - before - {"uid"}
    if not lost and not gained:
        return dict(prompts)
    found = _find({prompt_key(prompt.row) for prompt in prompts.values()}, dataset) if gained else {}
    fitted = {}
    for uid, prompt in prompts.items():
        if not gained or (key := prompt_key(prompt.row)) in found:
            row = {name: value for name, value in prompt.row.items() if name not in lost}
            fitted[uid] = replace(prompt, row=row | {name: found[key][name] for name in gained})
    changes = [f"{verb} the columns {sorted(names)}" for verb, names in (("gained", gained), ("lost", lost)) if names]
    logger.warning(
        f"verl_ext: the dataset has {' and '.join(changes)} since the checkpoint. Of the prompts that were waiting, "
        f"{len(fitted)} go on with today's columns, and {len(prompts) - len(fitted)} are dropped because they are no "
        "longer in the dataset."
    )
    return fitted


def _find(keys: set[PromptKey], dataset: Any) -> dict[PromptKey, Mapping[str, Any]]:
    found: dict[PromptKey, Mapping[str, Any]] = {}
    for row in map(dataset.__getitem__, range(len(dataset))):
        if (key := prompt_key(row)) in keys:
            found.setdefault(key, row)
            if len(found) == len(keys):
                break
    return found

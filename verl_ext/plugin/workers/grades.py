"""Notes an episode's score and token counts beside it, so that the driver need not read its tensors for them."""

import functools
from array import array
from collections.abc import Callable
from typing import Any

from verl_ext.plugin.settings import is_requested

GRADE = "verl_ext_grade"
"""The entry of the last output's ``extra_fields``: the score, and then each output's number of tokens with a loss."""


def noting_grades(compute_score: Callable) -> Callable:
    @functools.wraps(compute_score)
    async def compute_and_note(worker: Any, outputs: list[Any], kwargs: dict) -> None:
        await compute_score(worker, outputs, kwargs=kwargs)
        final = outputs[-1]
        if final.reward_score is not None and is_requested(worker.config):
            (score,) = array("f", [final.reward_score])  # rounded as verl stores it
            tokens = [len(each.response_mask) - list(each.response_mask).count(0) for each in outputs]
            final.extra_fields = {**final.extra_fields, GRADE: [score, *tokens]}

    return compute_and_note

"""A step's tokens, and the time that they stand for."""

from collections.abc import Iterable
from typing import NamedTuple

from verl_ext.core.records import Group, Rollout, Work

UPDATE_PASSES = 3
"""A token in the update costs three forward passes, with its backward pass."""


class Tokens(NamedTuple):
    generated: float
    """Sampled, in dropped groups too. Prompts, prefixes and observations are not."""
    scored: float
    """In the rows that have log-prob passes, however many passes there are."""
    trained: float
    """In the update's rows, with their prompts and prefixes, and without padding."""


def count_tokens(groups: Iterable[Group], work: Work, replayed: Iterable[Rollout]) -> Tokens:
    episodes = [episode for group in groups for episode in group.episodes]
    rows = [row for episode in episodes for row in episode.rows]
    return Tokens(
        sum(episode.generated for episode in episodes),
        sum(row.length for row in rows if row.key in work.scored),
        sum(row.length for row in rows if row.key in work.trained) + sum(sum(each.lengths) for each in replayed),
    )


def price(own: Tokens, stock: Tokens, generation_share: float) -> float:
    """The time of ``own`` over that of ``stock``, of whose time generation is that share.

    It leaves out the wait for a step's longest rollout, and whatever a step costs regardless of its tokens.
    """
    training = (UPDATE_PASSES * own.trained + own.scored) / (UPDATE_PASSES * stock.trained + stock.scored)
    return generation_share * own.generated / stock.generated + (1 - generation_share) * training

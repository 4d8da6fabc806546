"""Where a saved trajectory is cut."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from verl_ext.core.records import Prefix


@dataclass(frozen=True)
class Trajectory:
    turns: list[list[int]]
    """The token ids that the policy generated, one list for each call."""
    observations: list[int] = field(default_factory=list)
    """A checksum of what the environment said after each turn but the last. The text itself is never replayed."""
    key: str = ""
    """Of the row that held it."""


def can_cut(turn_lengths: Sequence[int]) -> bool:
    """Whether there is something to replay and something left to generate."""
    return all(turn_lengths) and sum(turn_lengths) > 1


def cut(
    trajectory: Trajectory, ratio: float, max_replayed: int | None = None, max_remaining: int | None = None
) -> Prefix:
    """Keep ``ratio`` of the turns, or of a lone turn's tokens: at least one, and never the last.

    The caps count whole turns. Where they conflict, ``max_replayed`` wins.
    """
    turns = trajectory.turns
    if len(turns) == 1:
        return Prefix(opening=turns[0][: _share(len(turns[0]), ratio)], parent=trajectory.key)
    kept = max(_share(len(turns), ratio), len(turns) - (max_remaining or len(turns)))
    kept = min(kept, max_replayed or kept)
    return Prefix(turns[:kept], trajectory.observations[:kept], parent=trajectory.key)


def _share(total: int, ratio: float) -> int:
    return min(max(int(ratio * total + 0.5), 1), total - 1)

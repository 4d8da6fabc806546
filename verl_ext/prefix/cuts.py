"""Where a saved trajectory is cut."""

from collections.abc import Sequence
from dataclasses import dataclass, field

Turns = Sequence[Sequence[int]]
"""The token ids that the policy generated in an episode, one sequence for each call."""


@dataclass(frozen=True)
class Prefix:
    """What an episode is given instead of generating it: whole ``turns``, then the ``opening`` of the next."""

    turns: list[list[int]] = field(default_factory=list)
    opening: list[int] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.turns or self.opening)


def can_cut(turn_lengths: Sequence[int]) -> bool:
    """Whether there is something to replay and something left to generate."""
    return all(turn_lengths) and sum(turn_lengths) > 1


def cut(turns: Turns, ratio: float) -> Prefix:
    """Keep ``ratio`` of the turns, or of a lone turn's tokens: at least one, and never the last."""
    if len(turns) > 1:
        return Prefix(turns=[list(turn) for turn in turns[: _kept(len(turns), ratio)]])
    return Prefix(opening=list(turns[0][: _kept(len(turns[0]), ratio)]))


def _kept(total: int, ratio: float) -> int:
    return min(max(int(ratio * total + 0.5), 1), total - 1)

"""A pilot is the first few rollouts of a group. The others are rolled only if those disagree.

The rule looks at scores alone, so within a prompt the passes and the failures are still fair draws, and the group's
expected gradient keeps its direction. It is shorter, by the factor that docs/prompts.md tabulates.
"""

import math
from collections.abc import Sequence


def ends_group(scores: Sequence[float | None]) -> bool:
    """None stands for a rollout that crashed, or has no score yet. Such a pilot proves nothing."""
    return len(set(scores)) == 1 and scores[0] is not None and math.isfinite(scores[0])

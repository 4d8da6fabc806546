"""Whether a rollout passed, and how much a group with k passes out of n can teach."""

import math
from collections.abc import Sequence
from typing import Any

from verl_ext.core.records import PassCount


def has_passed(score: float, verdict: Any, threshold: float) -> bool | None:
    """Judge a rollout by the reward's own ``verdict`` if it gave one, else by its score. None: it has no grade.

    verl copies a bare score into the ``acc`` field, so a verdict of -1 or 0.1 is a score, and must not be read
    for its truth value.
    """
    verdict = verdict.item() if hasattr(verdict, "item") else verdict  # a NumPy scalar
    value = score if verdict is None else float(verdict)
    if not (math.isfinite(score) and math.isfinite(value)):
        return None
    if isinstance(verdict, bool) or (value in (0, 1) and value != score):
        return bool(value)
    return value >= threshold


def measures(count: PassCount) -> dict[str, float]:
    """The paper's four measures of signal. Each peaks where half of the group passes."""
    k, n, p = count.passes, count.size, count.rate
    return {
        "reward_entropy": sum(-q * math.log2(q) for q in (p, 1 - p) if q > 0),
        "filter_survival": 1 - p**n - (1 - p) ** n,
        "advantage_energy": k * (n - k) / max(n - 1, 1) ** 2,
        "contrastive_pairs": k * (n - k),
    }


def signal_metrics(groups: Sequence[PassCount], turns: Sequence[int]) -> dict[str, float]:
    """``turns`` says how many of the dataloader's prompts each group stands for."""
    metrics: dict[str, float] = {"complete": len(groups), "valid": sum(group.has_signal for group in groups)}
    for passes in range(max((group.size + 1 for group in groups), default=0)):
        metrics[f"passes/{passes}"] = sum(group.passes == passes for group in groups)
    found = [measures(group) for group in groups]
    for name in found[0] if found else ():
        metrics[name] = sum(each[name] for each in found) / len(found)
    if any(turns):
        passed = sum(times * group.rate for group, times in zip(groups, turns, strict=True))
        metrics["unprefixed_pass_rate"] = passed / sum(turns)
    return metrics

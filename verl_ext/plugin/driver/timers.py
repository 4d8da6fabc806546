"""Reads verl's timers for ``+ext=auto``."""

from collections.abc import Mapping

from verl_ext.core.auto import Seconds


def read_seconds(timers: Mapping[str, float], trainer_mode: str) -> Seconds | None:
    """None in ``separate_async``, where generation runs beside training, and verl times only the wait for a batch."""
    if trainer_mode == "separate_async":
        return None
    generation = timers.get("gen", 0) + timers.get("reward", 0)
    return Seconds(generation, sum(timers.get(name, 0) for name in ("old_log_prob", "ref", "update_actor")))

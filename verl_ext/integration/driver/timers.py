"""Reads verl's timers for ``+ext=auto``."""

from collections.abc import Mapping

from verl_ext.core.economy.auto import Seconds

_IDLE_SHARE = 0.1


def read_seconds(timers: Mapping[str, float], trainer_mode: str) -> Seconds:
    """In ``separate_async``, ``gen`` is only the wait for a batch, and generation goes on while the trainer works.

    So a trainer that had to wait for more than a little was no quicker than generation, which took the whole step.
    """
    generation = timers.get("gen", 0) + timers.get("reward", 0)
    passes, update = timers.get("old_log_prob", 0) + timers.get("ref", 0), timers.get("update_actor", 0)
    if trainer_mode == "separate_async":
        generation += timers.get("switch_wait", 0)
        generation += passes + update if generation > _IDLE_SHARE * (passes + update) else 0
    return Seconds(generation, passes, update)

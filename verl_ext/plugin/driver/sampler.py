"""Watches the groups that verl's sampler deletes: filtered, stale and surplus ones, and those that crashed."""

from collections.abc import Callable
from typing import Any

from verl_ext.errors import ExtError
from verl_ext.plugin import transfer


class DroppedGroups:
    def __init__(self, sampler: Any, batch_size: int, observe: Callable[[dict[str, dict]], object]) -> None:
        """``observe`` gets the tags of their rows, while those still exist."""
        self.crashed = 0
        """Since the last batch."""
        self._sampler, self._observe, self._limit = sampler, observe, max(8 * batch_size, 64)
        if hasattr(sampler, "_clear_groups"):
            self._clear_groups, sampler._clear_groups = sampler._clear_groups, self._observe_and_clear

    def _observe_and_clear(self, partition_id: str, uids: set[str]) -> None:
        if partition_id == transfer.PARTITION:
            rows = self._sampler.partitions[partition_id].items()
            tags = {key: tag for key, tag in rows if key.partition("_")[0] in uids}
            self._observe(tags)
            self.crashed += len(uids - {key.partition("_")[0] for key in tags})
        if self.crashed >= self._limit:  # verl replaces them without limit, and would hold its GPUs for ever
            raise ExtError(
                f"Every episode of {self.crashed} prompts crashed while a step waited for its batch. "
                "The agent workers' errors are earlier in this log."
            )
        self._clear_groups(partition_id, uids)

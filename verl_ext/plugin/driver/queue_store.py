"""The step's row store, on TransferQueue. A pooled row is the fresh row itself, so nothing about it can be lost."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from verl_ext.core.records import Advantage
from verl_ext.plugin import transfer

logger = logging.getLogger(__name__)

_LOSS_FIELDS = {"advantages", "old_log_probs", "ref_log_prob", "rollout_is_weights", "routed_experts"}


class QueueStore:
    def __init__(self, has_images: bool) -> None:
        self._has_images = has_images
        self._cleared: list[str] = []

    def advantages(self, keys: Sequence[str]) -> list[Advantage]:
        return [_advantage(*_arrays(row)) for row in transfer.read(keys, ["advantages", "response_mask"])]

    def token_ids(self, keys: Sequence[str]) -> Iterator[list[int]]:
        return (row["input_ids"].tolist() for row in transfer.read(keys, ["input_ids"]))

    def sizes(self, keys: Sequence[str]) -> list[int]:
        return transfer.tensor_bytes(keys, self._has_images)

    def can_train(self, keys: Sequence[str], fields: Collection[str]) -> bool:
        # TransferQueue drops a missing row with a warning, and a field that one row lacks without one.
        stored = transfer.describe(keys)
        if stored.size != len(keys):
            raise RuntimeError(f"TransferQueue has lost {len(keys) - stored.size} rows of the replay pool.")
        if missing := _LOSS_FIELDS.intersection(fields).difference(stored.field_names):
            logger.warning(f"verl_ext: pooled rows lack {sorted(missing)}, which the loss now uses. Emptying the pool.")
        return not missing

    def unfinished(self) -> Collection[str]:
        return transfer.tags_by_key().keys()

    def clear(self, keys: Iterable[str]) -> None:
        """They go with the step's own rows, because TransferQueue walks the whole pool at each deletion."""
        self._cleared += keys

    def pop_cleared(self) -> list[str]:
        cleared, self._cleared = self._cleared, []
        return cleared


def advantages_in(
    batch: Mapping[str, torch.Tensor], keys: Sequence[str], wanted: Collection[str]
) -> dict[str, Advantage]:
    """From the padded batch that the driver holds anyway. It spares a read."""
    rows = zip(keys, *_arrays(batch), strict=True)
    return {key: _advantage(advantages, mask) for key, advantages, mask in rows if key in wanted}


def _arrays(fields: Mapping[str, torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
    return fields["advantages"].float().numpy(), fields["response_mask"].numpy()


def _advantage(advantages: np.ndarray, mask: np.ndarray) -> Advantage:
    live = advantages[mask != 0]
    return Advantage(float(np.abs(live).sum()), len(live))

"""``ext.reuse_log_probs``: until the optimizer has stepped, the update's own log-probs are the old ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from verl import DataProto
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.workers.utils.padding import no_padding_2_padding, response_to_nested

CORRECTION = "verl_ext_correction"
MISMATCH = "verl_ext/mismatch"


class Correction:
    """``algorithm.rollout_correction``. Not a dict or a dataclass: TensorDict would take those apart."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings


@torch.no_grad()
def with_old_log_probs(log_probs: torch.Tensor, data: TensorDict, correction: Correction) -> tuple[TensorDict, tuple]:
    """Do for a micro-batch what verl's driver does after its pass. A row without a pass has NaN, or no such field.

    Also returns its number of tokens, and verl's metrics of how they differ from the server's.
    """
    fields = ("old_log_probs", "rollout_log_probs", "response_mask", "responses")
    rows, old = data.select(*fields, strict=False).to_padded_tensor(), no_padding_2_padding(log_probs, data)
    if "old_log_probs" in rows:
        old = torch.where(rows["old_log_probs"].isnan(), old, rows["old_log_probs"])
    live = rows["response_mask"].bool()
    rows["old_log_probs"], rows["rollout_log_probs"] = old.where(live, 0), rows["rollout_log_probs"].where(live, 0)
    metrics, is_real = {}, live.any(-1)
    if is_real.any():
        real, metrics = compute_rollout_correction_and_add_to_batch(DataProto(rows[is_real]), correction.settings)
        metrics |= calculate_debug_metrics(real)
        if (weights := real.batch.get("rollout_is_weights", None)) is not None:
            rows["rollout_is_weights"] = weights.new_zeros(live.shape).index_put((is_real,), weights)
    data = data.clone(recurse=False)
    for name in rows.keys() & {"old_log_probs", "rollout_is_weights"}:
        data[name] = response_to_nested(rows[name], data["response_mask"])
    return data, (int(live.sum()), metrics)


def mismatch_metrics(micro_batches: Sequence[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Extremes are those of all micro-batches. Any other metric is their mean, weighted by tokens."""
    merged = {}
    for name in {name for _, metrics in micro_batches for name in metrics}:
        if known := [(tokens, each[name]) for tokens, each in micro_batches if not np.isnan(each.get(name, np.nan))]:
            tokens, values = zip(*known, strict=True)
            extreme = max if "_max" in name else min if "_min" in name else None
            merged[name] = float(extreme(values) if extreme else np.average(values, weights=tokens))
    return merged

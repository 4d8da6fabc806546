"""Makes each row of a thinned update count for the rollouts that it stands for."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.metric import AggregationType, Metric

from verl_ext.plugin.rows import episode_name

THINNING = "verl_ext_thinning"
_OUTPUTS = {"log_probs", "entropy"}
Loss = Callable[[dict[str, Any], TensorDict], tuple[torch.Tensor, dict[str, Any]]]
"""From the model's output and a micro-batch, to the loss and its metrics."""


class Thinning:
    """Not a dataclass or a tuple: TensorDict would take those apart."""

    def __init__(self, weights: dict[str, float], tokens: float) -> None:
        self.weights = weights
        """By ``episode_name``, where it is not 1."""
        self.tokens = tokens
        """A mini-batch's denominator in ``token-mean``."""


def weighted_loss(
    loss_of: Loss, model_output: dict[str, Any], data: TensorDict, thinning: Thinning
) -> tuple[torch.Tensor, dict[str, Any]]:
    """The weight multiplies the gradient of a row's outputs, so it covers every term of any loss, once.

    ``data`` must be the caller's own copy.
    """
    names = map(episode_name, data.get("uid").tolist(), data.get("session_id").tolist())
    weights = [thinning.weights.get(name, 1.0) for name in names]
    by_row = torch.tensor(weights, dtype=torch.float32, device=data["response_mask"].device)
    tu.assign_non_tensor_data(data, "batch_num_tokens", thinning.tokens)
    by_token = by_row.repeat_interleave(data["input_ids"].offsets().diff())
    scaled = {name: _scale_gradient(model_output[name], by_token) for name in model_output.keys() & _OUTPUTS}
    loss, metrics = loss_of({**model_output, **scaled}, data)
    for weight in sorted(set(weights) - {1}):
        part = _only_rows(data, by_row == weight)
        if part["response_mask"].values().any():
            loss = loss + _add_to_totals(loss_of, model_output, part, weight - 1, metrics)
    return loss, metrics


def _scale_gradient(output: Any, factors: torch.Tensor) -> torch.Tensor:
    values = (output.values() if output.is_nested else output).clone()
    if values.requires_grad:
        values.register_hook(lambda gradient: (gradient * factors.to(gradient.device)).to(gradient.dtype))
    return torch.nested.nested_tensor_from_jagged(values, output.offsets()) if output.is_nested else values


def _only_rows(data: TensorDict, is_wanted: torch.Tensor) -> TensorDict:
    part, mask = data.clone(recurse=False), data["response_mask"].clone()
    mask.values().masked_fill_(~is_wanted.repeat_interleave(mask.offsets().diff()), 0)
    part["response_mask"] = mask
    return part


@torch.no_grad()
def _add_to_totals(
    loss_of: Loss, model_output: dict[str, Any], part: TensorDict, times: float, metrics: dict[str, Any]
) -> torch.Tensor:
    """The gradient has its weights already. This gives them to the values that are logged."""
    loss, own = loss_of(model_output, part)
    for name, value in own.items():
        if isinstance(value, Metric) and value.aggregation is AggregationType.SUM:
            metrics[name].append(metrics[name].values.pop() + times * value.values[-1])
    return times * loss

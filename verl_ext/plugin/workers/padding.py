"""Keeps rows without a loss out of the loss, and out of its metrics."""

import math
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.utils.metric import AggregationType, Metric

ROW_MULTIPLE = "verl_ext_row_multiple"


def without_spare_rows(data: TensorDict, ranks: Any) -> TensorDict:
    """verl's mini-batches are all of one size. This cuts off the padding with which one ends on every rank."""
    if not (multiple := tu.get_non_tensor_data(data, ROW_MULTIPLE, default=None)):
        return data
    ends = [index + 1 for index, mask in enumerate(data["loss_mask"].unbind()) if mask.any()]
    needed = torch.tensor([max(ends, default=1)], device=get_device_name())
    torch.distributed.all_reduce(needed, torch.distributed.ReduceOp.MAX, ranks)
    size = math.ceil(needed.item() / multiple) * multiple
    return data if size == len(data) else tu.index_select_tensor_dict(data, list(range(size)))


def without_padding(model_output: dict[str, Any], data: TensorDict) -> tuple[dict[str, Any], TensorDict]:
    """A mask is not enough: a loss such as ``geo_mean`` takes a mean over rows, masked or not."""
    is_real = torch.stack([row.any() for row in data["loss_mask"].unbind()])
    if is_real.all():
        return model_output, data
    lengths = data["prompts"].offsets().diff() + data["responses"].offsets().diff()
    is_kept = is_real.repeat_interleave(lengths)
    offsets = torch.nn.functional.pad(lengths[is_real].cumsum(0), (1, 0))

    def kept(output: Any) -> Any:
        if isinstance(output, torch.Tensor) and output.is_nested:
            values = output.values()
            return torch.nested.nested_tensor_from_jagged(values[is_kept], offsets.to(values.device))
        return output[is_kept] if isinstance(output, torch.Tensor) and output.shape[:1] == is_kept.shape else output

    rows = tu.index_select_tensor_dict(data, is_real.nonzero()[:, 0].tolist())
    return {name: kept(output) for name, output in model_output.items()}, rows


class Nothing(float):
    """The metric of a micro-batch without a token to train on. Ranks must report equally many, so it holds a place."""


def without_empty_means(metrics: dict[str, Any]) -> None:
    """In a mini-batch's metrics, gathered from its ranks, make each mean one over the micro-batches that had tokens."""
    for name, value in list(metrics.items()):
        ranks = value if isinstance(value, list) else [value]
        if ranks and all(isinstance(each, Metric) and each.aggregation is AggregationType.MEAN for each in ranks):
            real = [item for each in ranks for item in each.values if not isinstance(item, Nothing)]
            for each in ranks:
                each.values = [fmean(real or [0]) if isinstance(item, Nothing) else item for item in each.values]
            if not real:
                del metrics[name]

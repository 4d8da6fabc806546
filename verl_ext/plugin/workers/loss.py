"""Wraps the actor's loss: makes padding harmless, weighs thinned groups, and measures the replayed rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
from tensordict import TensorDict
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric
from verl.workers.utils.padding import no_padding_2_padding

from verl_ext.plugin.workers.audit import AUDIT, COUNTS, audit_rows
from verl_ext.plugin.workers.old_log_probs import CORRECTION, MISMATCH, with_old_log_probs
from verl_ext.plugin.workers.padding import Nothing, without_empty_means, without_padding, without_spare_rows
from verl_ext.plugin.workers.row_weights import THINNING, Loss, weighted_loss

REPLAYED_UIDS = "verl_ext_replayed_uids"
SUMS = ("verl_ext/tokens", "verl_ext/clipped", "verl_ext/ratio", "verl_ext/ratio_squared")
"""Totals over replayed tokens. verl averages them over micro-batches, which leaves their quotients right."""


def with_wrapped_loss(worker: Any, actor_config: Any) -> Any:
    """A Ray actor class like ``worker``, whose actor uses ``wrapped_loss`` around whatever loss it is given."""
    stock = worker.__ray_actor_class__
    clip = ClipRule(actor_config)

    class Actor(stock.actor_worker_cls):  # type: ignore[name-defined]
        @register(dispatch_mode=Dispatch.ONE_TO_ALL)
        def set_loss_fn(self, loss_fn: Callable) -> None:
            super().set_loss_fn(partial(wrapped_loss, loss_fn, clip))

        def train_batch(self, data: TensorDict) -> TensorDict:
            return super().train_batch(without_spare_rows(data, self.engine.get_data_parallel_group()))

        def _postprocess_output(self, *args: Any, **kwargs: Any) -> TensorDict:
            output = super()._postprocess_output(*args, **kwargs)
            without_empty_means(tu.get(output, "metrics"))
            return output

    return ray.remote(type(stock.__name__, (stock,), {"actor_worker_cls": Actor}))


class ClipRule:
    """The range outside which PPO stops a token's gradient."""

    def __init__(self, actor: Any) -> None:
        self.low = 1 - (actor.clip_ratio if actor.clip_ratio_low is None else actor.clip_ratio_low)
        self.high = 1 + (actor.clip_ratio if actor.clip_ratio_high is None else actor.clip_ratio_high)
        self.per_sequence = actor.policy_loss.loss_mode == "gspo"


def wrapped_loss(
    loss_fn: Callable, clip: ClipRule, model_output: Any = None, data: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, dict[str, Any]]:
    if model_output is None:  # distillation also calls its loss with the logits alone
        return loss_fn(data=data, **kwargs)
    guarded = partial(_guarded_loss, lambda output, rows: loss_fn(model_output=output, data=rows, **kwargs))
    mismatch = {}
    if correction := tu.get_non_tensor_data(data, CORRECTION, default=None):
        data, mismatch[MISMATCH] = with_old_log_probs(model_output["log_probs"], data, correction)
    loss, metrics = guarded(model_output, data)
    metrics.update(mismatch)
    if (expected := tu.get_non_tensor_data(data, AUDIT, default=None)) is not None:

        def loss_of(log_probs: torch.Tensor) -> torch.Tensor:
            return guarded({**model_output, "log_probs": log_probs}, data)[0]

        metrics.update(audit_rows(loss_of, model_output["log_probs"], data, expected))
    if replayed_uids := tu.get_non_tensor_data(data, REPLAYED_UIDS, default=None):
        metrics.update(zip(SUMS, _replay_sums(model_output["log_probs"], data, replayed_uids, clip), strict=True))
    return loss, metrics


def _without_junk(data: TensorDict) -> TensorDict:
    """A copy with zeros under the mask. Most of verl's losses multiply by the mask, which lets a NaN through."""
    data, live = data.clone(recurse=False), data["response_mask"].values().bool()
    for name in ("old_log_probs", "ref_log_prob", "advantages", "rollout_is_weights"):
        if name in data:
            data[name] = data[name].clone()
            data[name].values().masked_fill_(~live, 0)
    return data


def _guarded_loss(loss_of: Loss, model_output: dict[str, Any], data: TensorDict) -> tuple[torch.Tensor, dict[str, Any]]:
    data = _without_junk(data)
    if data["response_mask"].values().any():
        model_output, data = without_padding(model_output, data)
        if thinning := tu.get_non_tensor_data(data, THINNING, default=None):
            return weighted_loss(loss_of, model_output, data, thinning)
        return loss_of(model_output, data)
    # On nothing but padding, verl's losses raise or divide by zero. Every rank must still run the same backward
    # pass and report the same metrics, so compute the loss as if the tokens were live, and multiply it by zero.
    data["response_mask"] = torch.ones_like(data["response_mask"])
    tu.assign_non_tensor_data(data, "batch_num_tokens", max(data["batch_num_tokens"], 1))
    loss, metrics = loss_of(model_output, data)
    zeroed = {
        name: Metric(value.aggregation, Nothing()) for name, value in metrics.items() if isinstance(value, Metric)
    }
    return loss * 0, {**metrics, **zeroed}


@torch.no_grad()
def _replay_sums(log_probs: torch.Tensor, data: TensorDict, uids: frozenset[str], clip: ClipRule) -> list[float]:
    padded = data.select("response_mask", "old_log_probs", "advantages").to_padded_tensor()
    is_replayed = torch.tensor([uid in uids for uid in data.get("uid").tolist()], device=log_probs.device)
    live = padded["response_mask"].bool() & is_replayed[:, None]
    log_ratio = (no_padding_2_padding(log_probs, data) - padded["old_log_probs"]).float().where(live, 0)
    if clip.per_sequence:
        log_ratio = (log_ratio.sum(-1, keepdim=True) / live.sum(-1, keepdim=True).clamp(min=1)).expand_as(live)
    ratio, advantages = log_ratio[live].clamp(-20, 20).exp(), padded["advantages"][live]
    clipped = ((advantages > 0) & (ratio > clip.high)) | ((advantages < 0) & (ratio < clip.low))
    return [float(total) for total in (len(ratio), clipped.sum(), ratio.sum(), ratio.square().sum())]


def pop_worker_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    """Take the workers' totals out of a step's ``metrics``, and return what they come to."""
    tokens, clipped, ratio, squared = (metrics.pop(f"actor/{name}", 0.0) for name in SUMS)
    rows, prefixed, replayed = (metrics.pop(f"actor/{name}", 0.0) for name in COUNTS)
    results = {}
    if tokens:
        results.update({"ext/replay/clip_fraction": clipped / tokens, "ext/replay/ess": ratio**2 / (tokens * squared)})
    if rows:
        results.update({"ext/audit/prefixed_share": prefixed / rows, "ext/audit/replayed_share": replayed / rows})
    return results

"""Batched token-by-token generation with a transformers model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch


@dataclass
class Request:
    """One sequence to generate. ``generate`` fills in the last three fields."""

    prompt_ids: list[int]
    max_tokens: int
    rng: random.Random
    """The request's own, so that its tokens don't depend on what it is batched with."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop_ids: frozenset[int] = frozenset()
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False


def sampling_log_probs(logits: torch.Tensor, requests: Sequence[Request]) -> torch.Tensor:
    """Each row's distribution after its temperature, top-k and top-p, in that order. Temperature 0 is greedy."""
    vocabulary = logits.shape[-1]
    logits = logits.float() / torch.tensor([[each.temperature or 1.0] for each in requests])
    top_k = [1 if each.temperature == 0 else each.top_k if each.top_k > 0 else vocabulary for each in requests]
    if min(top_k) < vocabulary or any(each.top_p < 1 for each in requests):
        ranked, order = logits.sort(dim=-1, descending=True)
        cut = torch.arange(vocabulary) >= torch.tensor(top_k)[:, None]
        probs = ranked.masked_fill(cut, -torch.inf).softmax(-1)
        top_p = torch.tensor([[each.top_p if each.top_p < 1 else torch.inf] for each in requests])
        cut |= probs.cumsum(-1) - probs >= top_p
        logits = logits.masked_fill(cut.scatter(-1, order, cut), -torch.inf)
    return logits.log_softmax(-1)


@torch.inference_mode()
def generate(model: torch.nn.Module, requests: Sequence[Request], aborted: Callable[[], bool]) -> None:
    """Run ``requests`` to their ends, or until ``aborted()``; the tokens so far then stay in them."""
    width = max(len(each.prompt_ids) for each in requests)
    inputs = torch.tensor([[0] * (width - len(each.prompt_ids)) + each.prompt_ids for each in requests])
    mask = torch.arange(width) >= torch.tensor([[width - len(each.prompt_ids)] for each in requests])
    cache = None
    while not aborted():
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = model(
            inputs, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        )
        cache = output.past_key_values
        log_probs = sampling_log_probs(output.logits[:, -1], requests)
        cumulative = log_probs.double().exp().cumsum(-1)
        uniform = torch.tensor([[1 - each.rng.random()] for each in requests], dtype=torch.float64)
        inputs = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
        chosen = zip(requests, inputs[:, 0].tolist(), log_probs.gather(-1, inputs)[:, 0].tolist(), strict=True)
        for request, token, log_prob in chosen:
            request.token_ids.append(token)
            request.log_probs.append(log_prob)
            request.finished = token in request.stop_ids or len(request.token_ids) >= request.max_tokens
        running = [row for row, each in enumerate(requests) if not each.finished]
        if not running:
            return
        if len(running) < len(requests):
            cache.batch_select_indices(torch.tensor(running))
            requests, inputs, mask = [requests[row] for row in running], inputs[running], mask[running]
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)

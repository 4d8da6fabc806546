"""PPO's loss, row by row in plain PyTorch, for comparison with what verl's engine computed."""

import torch
from transformers import AutoModelForCausalLM


def load(model_folder, weights):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    model.load_state_dict(weights)
    return model


def _distributions(model, row):
    return model(row["input_ids"][None]).logits[0, len(row["prompts"]) - 1 : -1].log_softmax(-1)


def response_log_probs(model, row):
    return _distributions(model, row).gather(-1, row["input_ids"][len(row["prompts"]) :, None])[:, 0]


def response_entropy(model, row):
    log_probs = _distributions(model, row)
    return -(log_probs.exp() * log_probs).sum(-1)


def loss_and_gradients(model, rows, live_tokens, actor, denominator, nudge=(0, 0)):
    """``live_tokens(row)`` says which response tokens have a loss. The rows' masks are not used.

    ``denominator`` is (rows, tokens), where None stands for the rows' own tokens. A row may have a ``weight``.
    """
    token_losses = []
    for row in rows:
        live = live_tokens(row)
        log_probs = response_log_probs(model, row)[live]
        log_ratio, advantages = log_probs - row["old_log_probs"][live], row["advantages"][live]
        if actor.policy_loss.loss_mode == "gspo":
            log_ratio = log_probs - log_probs.detach() + log_ratio.mean().detach()
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - actor.clip_ratio_low + nudge[0], 1 + actor.clip_ratio_high + nudge[1])
        losses = torch.maximum(-advantages * ratio, -advantages * clipped)
        if actor.policy_loss.loss_mode != "gspo":
            losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * actor.clip_ratio_c), losses)
        if "rollout_is_weights" in row:
            losses = losses * row["rollout_is_weights"][live]
        if actor.use_kl_loss:
            gap = row["ref_log_prob"][live] - log_probs
            losses = losses + actor.kl_loss_coef * (gap.exp() - gap - 1).clamp(max=10)
        if actor.entropy_coeff:
            losses = losses - actor.entropy_coeff * response_entropy(model, row)[live]
        token_losses.append(losses * row.get("weight", 1))
    loss = _aggregate(token_losses, actor, *denominator)
    model.zero_grad()
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def _aggregate(token_losses, actor, rows, tokens):
    total = torch.cat(token_losses).sum()
    return {
        "token-mean": total / (tokens or sum(map(len, token_losses))),
        "token-sum": total,
        "seq-mean-token-sum": total / rows,
        "seq-mean-token-mean": sum(losses.mean() for losses in token_losses) / rows,
        "seq-mean-token-sum-norm": total / rows / (actor.loss_scale_factor or 1),
    }[actor.loss_agg_mode]

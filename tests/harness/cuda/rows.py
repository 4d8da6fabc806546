"""A random model, and made-up rows of every kind that reaches the optimizer."""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from harness import reference
from verl_ext.commands.demo.model import byte_tokenizer

PROMPT_TOKENS = 9
# On both sides of each of PPO's bounds (0.8, 1.2 and 3), and too far from them for bf16 to move a token across.
STALE_RATIOS = torch.tensor([0.5, 0.65, 0.95, 1.05, 1.5, 4.0])


def random_model(folder):
    """Its weights are exact in bf16, so an engine and the reference start from the same numbers."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    config = Qwen3Config(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        max_position_embeddings=512,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = Qwen3ForCausalLM(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@torch.no_grad()
def made_up_row(model, uid, session, advantage, length, prefix=0, is_stale=False):
    ids, mask = torch.randint(3, model.config.vocab_size, (PROMPT_TOKENS + length,)), torch.arange(length) >= prefix
    row = {
        **{"uid": uid, "session_id": session, "input_ids": ids, "position_ids": torch.arange(len(ids))},
        **{"prompts": ids[:PROMPT_TOKENS], "responses": ids[PROMPT_TOKENS:]},
        **{"response_mask": mask.long(), "loss_mask": mask.long(), "advantages": advantage * mask.float()},
        **{"rollout_is_weights": 0.5 + torch.rand(length), "prefix": prefix},
    }
    log_probs = reference.response_log_probs(model, row)
    ratios = STALE_RATIOS[torch.randint(len(STALE_RATIOS), (length,))] if is_stale else torch.ones(length)
    # The KL term gives every live token a gradient, even where PPO clips.
    return {**row, "old_log_probs": log_probs - ratios.log(), "ref_log_prob": log_probs + 0.5, "log_probs": log_probs}


def live_tokens(row):
    return torch.arange(len(row["responses"])) >= row["prefix"]


def mixed_rows(model):
    """Two rows of each kind: fresh or replayed, with or without a prefix."""
    kinds = {"fresh": (0, False), "prefixed": (17, False), "replayed": (0, True), "both": (40, True)}
    return [
        made_up_row(model, uid, session, advantage, prefix + live, prefix, is_stale)
        for uid, (prefix, is_stale) in kinds.items()
        for session, (advantage, live) in enumerate([(1.3, 11), (-0.7, 26)])
    ]


def skewed_rows(model):
    """A prefixed group of one pass and three failures, which thinning cuts to one of each, and a pair."""
    skewed = [(1.5, 20), (-0.5, 9), (-0.5, 23), (-0.5, 41)]
    return [
        *(made_up_row(model, "skewed", index, *each, prefix=5) for index, each in enumerate(skewed)),
        *(made_up_row(model, "even", index, *each) for index, each in enumerate([(0.7, 12), (-0.7, 7)])),
    ]


def padding_row(model, session):
    return made_up_row(model, "pad", session, 0.0, length=1, prefix=1)

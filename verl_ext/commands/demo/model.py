"""A tiny Qwen3 model, warm-started to solve the demo's task some of the time."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

from verl_ext.tasks.running_sums import DIGITS

WARM_START_STEPS = 700
_BATCH = 48
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role[0] }}{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)


def byte_tokenizer() -> Qwen2Tokenizer:
    """One token for each byte."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: index for index, token in enumerate([*specials, *sorted(ByteLevel.alphabet())])}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>", extra_special_tokens=specials[1:2])
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def _teacher(digits: list[int], rng: random.Random) -> list[int]:
    """Running sums from a teacher who often slips when adding a 7, 8 or 9, so some problems are harder."""
    answer, total = [], 0
    for digit in digits:
        slip = rng.random() < (0.4 if digit >= 7 else 0.01)
        total = (total + digit + slip) % 10
        answer.append(total)
    return answer


def warm_start(folder: Path, on_step: Callable[[], None] = lambda: None) -> None:
    """Train the model to imitate the teacher, and save it with its tokenizer."""
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = byte_tokenizer()
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=2048,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.05,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = Qwen3ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=WARM_START_STEPS, cycle_momentum=False)
    for _ in range(WARM_START_STEPS):
        texts = []
        for _ in range(_BATCH):
            digits = rng.choices(range(10), k=DIGITS)
            question, answer = ("".join(map(str, part)) for part in (digits, _teacher(digits, rng)))
            texts.append(f"<|im_start|>u{question}<|im_end|>\n<|im_start|>a{answer}<|im_end|>")
        tokens = torch.tensor(tokenizer(texts)["input_ids"])
        logits = model(tokens[:, :-1], logits_to_keep=DIGITS + 1, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -DIGITS - 1 :].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

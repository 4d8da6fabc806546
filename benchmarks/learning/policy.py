"""The benchmark's model: a one-layer Qwen3, its warm start, and a quick way to run it."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM
from transformers.models.qwen3.modeling_qwen3 import rotate_half

from learning.tasks import BASE, EOS, PAD, VOCABULARY, Task

CONTEXT = 32
_HEADS, _HEAD_SIZE = 2, 32
_WARM_START_STEPS, _WARM_START_BATCH = 4000, 64


class Policy:
    """The logits of transformers' own forward pass, several times sooner, for as long as the weights stay the same.

    With one layer, a query, key or value depends only on its token and position, so all of them fit in a small
    table, and the rest of the layer is needed only where a logit is.
    """

    def __init__(self, model: Qwen3ForCausalLM) -> None:
        self._model, self._layer = model, model.model.layers[0]
        attention = self._layer.self_attn
        inputs = self._layer.input_layernorm(model.model.embed_tokens(torch.arange(len(VOCABULARY))))
        cos, sin = (part[0, :, None, None] for part in model.model.rotary_emb(inputs, torch.arange(CONTEXT)[None]))
        queries = attention.q_norm(attention.q_proj(inputs).view(-1, _HEADS, _HEAD_SIZE))
        keys = attention.k_norm(attention.k_proj(inputs).view(-1, _HEADS, _HEAD_SIZE))
        queries, keys = ((part * cos + rotate_half(part) * sin).flatten(0, 1) for part in (queries, keys))
        self._queries, self._keys = queries * attention.scaling, keys
        self._values = attention.v_proj(inputs).view(-1, _HEADS, _HEAD_SIZE)

    def logits(self, tokens: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """Those that follow each token where ``wanted`` is true, row by row."""
        rows, columns = wanted.nonzero(as_tuple=True)
        width = tokens.shape[1]
        cells = torch.arange(width) * len(VOCABULARY) + tokens
        distinct, which = cells[rows, columns].unique(return_inverse=True)
        table = torch.einsum("qhd,khd->hqk", self._queries[distinct], self._keys).flatten(1)
        scores = table.index_select(1, (which[:, None] * len(self._keys) + cells[rows]).flatten())
        hidden = torch.zeros(len(rows), width).masked_fill_(torch.arange(width) > columns[:, None], -torch.inf)
        weights = (scores.view(_HEADS, -1, width) + hidden).softmax(-1)
        by_token = torch.zeros(_HEADS, len(rows), len(VOCABULARY))
        by_token = by_token.scatter_add(2, tokens[rows].expand(_HEADS, -1, -1), weights)
        attended = torch.einsum("hnv,vhd->nhd", by_token, self._values).flatten(1)
        state = self._model.model.embed_tokens(tokens[rows, columns]) + self._layer.self_attn.o_proj(attended)
        state = state + self._layer.mlp(self._layer.post_attention_layernorm(state))
        return self._model.lm_head(self._model.model.norm(state))


def padded(rows: list[list[Any]], filler: int = PAD) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.from_numpy(np.array([row + [filler] * (width - len(row)) for row in rows]))


def new_model() -> Qwen3ForCausalLM:
    config = Qwen3Config(
        vocab_size=len(VOCABULARY),
        hidden_size=_HEADS * _HEAD_SIZE,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS,
        head_dim=_HEAD_SIZE,
        max_position_embeddings=2048,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.05,
        eos_token_id=EOS,
        pad_token_id=PAD,
    )
    return Qwen3ForCausalLM(config)


def warm_started(task: Task, folder: Path) -> Path:
    if not (folder / task.name / "model.safetensors").exists():
        _warm_start(task, folder / task.name)
    return folder / task.name


def _warm_start(task: Task, folder: Path) -> None:
    """Distil the task's teacher into a new model, and save it with its tokenizer."""
    torch.manual_seed(0)
    model, rng, teacher = new_model(), random.Random(0), task.teacher()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=_WARM_START_STEPS, cycle_momentum=False)
    for step in range(_WARM_START_STEPS):
        problems = task.problems(_WARM_START_BATCH, seed=1000 + step)
        tokens, masks, targets = zip(*(_lesson(task, problem, teacher, rng) for problem in problems), strict=True)
        logits = Policy(model).logits(padded(list(tokens))[:, :-1], padded(list(masks), 0)[:, 1:].bool())
        functional.cross_entropy(logits, torch.tensor([row for rows in targets for row in rows])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tokenizer = Qwen2Tokenizer(vocab={text: i for i, text in enumerate(VOCABULARY)}, merges=[], eos_token="<|im_end|>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def _lesson(
    task: Task, problem: list[int], teacher: list[tuple[float, int]], rng: random.Random
) -> tuple[list[int], list[int], list[list[float]]]:
    """One of the teacher's episodes: its tokens, which of them are the teacher's, and the distribution of each."""
    episode = task.episode(problem)
    tokens, mask, targets = [], [], []
    observation: list[int] | None = episode.prompt
    while observation is not None:
        turn: list[int] = []
        while len(turn) < task.turn_tokens and EOS not in turn:
            right, entry = episode.right_token(turn)
            slip, offset = (0.0, 1) if entry is None else teacher[entry]
            targets.append([0.0] * len(VOCABULARY))
            targets[-1][right], targets[-1][(right + offset) % BASE] = 1 - slip, slip
            turn.append((right + offset) % BASE if rng.random() < slip else right)
        tokens += observation + turn
        mask += [0] * len(observation) + [1] * len(turn)
        observation = episode.step(turn)
    return tokens, mask, targets

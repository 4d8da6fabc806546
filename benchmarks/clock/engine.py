"""What Megatron's work costs: tokens, attention, passes, recomputation, pipeline bubbles and padding."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clock import hardware
from clock.hardware import Model

Ranks = Sequence[Sequence[int]]
"""The lengths of each data-parallel rank's rows."""


@dataclass(frozen=True)
class Engine:
    model: Model
    tensor: int
    pipeline: int
    ranks: int
    micro_batch_tokens: int
    recomputation: Mapping[str, Any]
    """Megatron's ``recompute_*`` settings."""

    def score(self, ranks: Ranks) -> float:
        """The seconds of a log-prob pass, for which the weights are loaded and offloaded."""
        return self._pipeline(ranks, is_update=False) + 2 * self._weight_bytes / hardware.HOST_BYTES_PER_SECOND

    def update(self, mini_batches: Sequence[Ranks]) -> float:
        """After each mini-batch the ranks wait for each other, reduce float32 gradients and gather the weights."""
        exchange = 3 * self._weight_bytes / hardware.NETWORK_BYTES_PER_SECOND
        offload = 2 * (1 + 6 / self.ranks) * self._weight_bytes / hardware.HOST_BYTES_PER_SECOND
        return sum(self._pipeline(ranks, is_update=True) + exchange for ranks in mini_batches) + offload

    @property
    def _weight_bytes(self) -> float:
        return 2 * self.model.parameters / (self.tensor * self.pipeline)

    def _pipeline(self, ranks: Ranks, is_update: bool) -> float:
        """verl gives all ranks equally many micro-batches. A pipeline fills and drains at the pace of its slowest."""
        linear, square = self._flops(is_update)
        speed = hardware.TRAINING_FLOPS * self.tensor * self.pipeline
        least = hardware.LEAST_LAYER_SECONDS * self.model.layers / self.pipeline * linear / self._flops(False)[0]
        seconds = []
        for micro_batches in _split(ranks, self.micro_batch_tokens):
            stages = [max(sum(linear * row + square * row**2 for row in rows) / speed, least) for rows in micro_batches]
            seconds.append(sum(stages) + (self.pipeline - 1) * max(stages))
        return max(seconds)

    def _flops(self, is_update: bool) -> tuple[float, float]:
        """The factors of a row's length and of its square. Attention is causal, and a backward pass costs two."""
        model = self.model
        head = 2 * model.vocabulary * model.width
        layers, attention = 2 * model.parameters - 2 * head, 2 * model.layers * model.heads * model.head_size
        if not is_update:
            return layers + head, attention
        again, attention_again = self._recomputed(layers)
        return 3 * (layers + head) + again, (3 + attention_again) * attention

    def _recomputed(self, layers: float) -> tuple[float, float]:
        """The FLOPs for each token, and the share of attention."""
        settings, model = self.recomputation, self.model
        if settings.get("recompute_granularity") == "full":
            is_block = settings["recompute_method"] == "block"
            share = min(settings["recompute_num_layers"] * self.pipeline / model.layers, 1) if is_block else 1
            return share * layers, share
        if settings.get("recompute_granularity") == "selective":
            modules = settings.get("recompute_modules") or ["core_attn"]
            return ("mlp" in modules) * 6 * model.layers * model.width * model.mlp_width, "core_attn" in modules
        return 0, 0


def _split(ranks: Ranks, limit: int) -> list[list[list[int]]]:
    """The fewest even micro-batches that fit. verl searches alike, but evens them by Karmarkar-Karp."""
    count = max(max(math.ceil(sum(rows) / limit), sum(2 * row > limit for row in rows)) for rows in ranks)
    while True:
        dealt = [_deal(rows, count) for rows in ranks]
        if all(sum(rows) <= limit for micro_batches in dealt for rows in micro_batches):
            return dealt
        if count >= min(map(len, ranks)):
            raise ValueError(f"These rows do not fit micro-batches of {limit} tokens.")
        count += 1


def _deal(rows: Sequence[int], count: int) -> list[list[int]]:
    loads: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for row in sorted(rows, reverse=True):
        load, members = loads[0]
        heapq.heapreplace(loads, (load + row, [*members, row]))
    return [members for _, members in loads]

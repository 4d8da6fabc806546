"""The constants of the model, and where each comes from. The GPUs are H100s with 80 GB, and weights are bfloat16."""

from typing import NamedTuple

GPU_BYTES = 80e9
TRAINING_FLOPS = 0.41 * 989e12
"""Megatron-LM's README reports a utilisation of 41% to 47% on H100s, rising with the model's size."""
SYNC_BYTES_PER_SECOND = 8.25e9
"""From the benchmark in the README of verl's checkpoint engine."""

# These four are assumed. Together they come to a few seconds of a step.
HOST_BYTES_PER_SECOND = 20e9
NETWORK_BYTES_PER_SECOND = 25e9
SLEEP_SECONDS = 1.0
"""For vLLM to give up its memory, and again to take it back."""
LEAST_LAYER_SECONDS = 5e-4
"""For one layer's forward pass, however few tokens a micro-batch has. It is what padding costs."""


class Pace(NamedTuple):
    """A replica's milliseconds, fitted to the kernel timings for vLLM 0.24 in NVIDIA's aiconfigurator-core 0.12.0.

    The fits cover 1 to 256 sequences of 1k to 32k tokens, with a mean error of 2% and a largest one of 8%.
    """

    step: float
    sequence: float
    million_cached: float
    """A decode step takes ``step``, and the other two for each sequence and for each million tokens of KV cache."""
    prefill_token: float


class Model(NamedTuple):
    parameters: float
    layers: int
    heads: int
    mlp_width: int
    paces: dict[int, Pace]
    """By the replica's tensor parallel size."""
    width: int = 5120
    head_size: int = 128
    kv_heads: int = 8
    vocabulary: int = 151936

    @property
    def kv_bytes(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.head_size


MODELS = {
    "32b": Model(32.8e9, 64, 64, 25600, {4: Pace(8.3, 0.019, 21.6, 0.033), 8: Pace(5.74, 0.016, 11.1, 0.021)}),
    "14b": Model(
        14.8e9,
        40,
        40,
        17408,
        {2: Pace(6.5, 0.013, 26.3, 0.027), 4: Pace(4.18, 0.012, 13.4, 0.016), 8: Pace(3.12, 0.010, 6.7, 0.011)},
    ),
}


def kv_capacity(model: Model, gpus: int, memory_share: float) -> int:
    """The tokens that one replica can cache."""
    return int((gpus * memory_share * GPU_BYTES - 2 * model.parameters) / model.kv_bytes)

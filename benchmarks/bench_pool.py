"""Times the pool's admit and draw beside two other prioritised buffers, each full at 30,000 items.

python3 -m venv build/peers && build/peers/bin/pip install torchrl==0.15.0 trl==1.13.0 pydantic requests
PYTHONPATH=. build/peers/bin/python benchmarks/bench_pool.py

The peers get an environment of their own, because torchrl needs another tensordict than verl does.

All three hold the same Python objects, made beforehand, and no tensors. The peers do less: neither evicts by age or
bytes, and torchrl draws with replacement.
"""

import random
import statistics
import time
from collections.abc import Callable

import torch
from torchrl.data import ListStorage, PrioritizedReplayBuffer
from trl.experimental.grpo_with_replay_buffer.grpo_with_replay_buffer_trainer import ReplayBuffer

from verl_ext.config import ReplayConfig
from verl_ext.core.records import Rollout
from verl_ext.core.replay.pool import RolloutPool

CAPACITY, ADMITTED, DRAWN = 30_000, 2048, 1024
FILLING_STEPS, TIMED_STEPS = 20, 100
Buffer = tuple[Callable[[int, list[Rollout]], object], Callable[[], list]]


def ours() -> Buffer:
    pool = RolloutPool(ReplayConfig(warmup_steps=0, tau_max=FILLING_STEPS, capacity=CAPACITY), seed=0)

    def admit(step: int, rollouts: list[Rollout]) -> None:
        pool.admit(rollouts)
        pool.expire(step + 1)

    return admit, lambda: pool.draw(2 * DRAWN)


def torchrl() -> Buffer:
    buffer = PrioritizedReplayBuffer(alpha=0.5, beta=0.0, storage=ListStorage(CAPACITY), collate_fn=lambda items: items)

    def admit(step: int, rollouts: list[Rollout]) -> None:
        buffer.update_priority(buffer.extend(rollouts), torch.tensor([each.advantage for each in rollouts]))

    return admit, lambda: buffer.sample(DRAWN)


def trl() -> Buffer:
    buffer = ReplayBuffer(CAPACITY)

    def admit(step: int, rollouts: list[Rollout]) -> None:
        buffer.add([each.advantage for each in rollouts], rollouts)

    return admit, lambda: buffer.sample(DRAWN)


def measure(buffer: Buffer) -> tuple[float, ...]:
    """Median milliseconds to admit, to draw, and for both."""
    (admit, draw), rng, timings = buffer, random.Random(0), []
    for step in range(FILLING_STEPS + TIMED_STEPS):
        # No two advantages are equal: a tie makes TRL's heap compare the items, which raises.
        rollouts = [Rollout([f"{step}_{i}_0"], [4000], rng.uniform(0.3, 2.5), step, 272_000) for i in range(ADMITTED)]
        start = time.perf_counter()
        admit(step, rollouts)
        middle = time.perf_counter()
        drawn = draw()
        end = time.perf_counter()
        if len(drawn) != DRAWN:
            raise RuntimeError(f"{len(drawn)} items were drawn, not {DRAWN}.")
        timings.append((middle - start, end - middle, end - start))
    return tuple(1000 * statistics.median(column) for column in zip(*timings[FILLING_STEPS:], strict=True))


def main() -> None:
    torch.set_num_threads(1)
    print(f"| Buffer | Admit {ADMITTED:,} (ms) | Draw {DRAWN:,} (ms) | Both (ms) |\n|---|---|---|---|")
    for name, build in (("verl_ext", ours), ("torchrl", torchrl), ("TRL", trl)):
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in measure(build())) + " |")


if __name__ == "__main__":
    main()

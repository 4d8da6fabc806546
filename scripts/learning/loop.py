"""GRPO in one process, for sweeps. The pool, layout and scheduler are the product's; advantages and loss are verl's."""

import itertools
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3ForCausalLM
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, compute_policy_loss_vanilla
from verl.workers.config import ActorConfig

from learning import protocol, rollouts
from learning.arms import Arm
from learning.policy import Policy, padded
from learning.protocol import Record
from learning.rollouts import Row, score
from learning.tasks import Task
from verl_ext.prefix.cuts import Prefix
from verl_ext.prefix.scheduler import Group, PrefixScheduler
from verl_ext.replay.layout import Grid, arrange
from verl_ext.replay.pool import Rollout, RolloutPool
from verl_ext.replay.thinning import thin


class Loop:
    def __init__(self, task: Task, model: Path, arm: Arm, learning_rate: float, seed: int) -> None:
        self.task, self.arm, self.ext = task, arm, arm.config(seed)
        self.model = Qwen3ForCausalLM.from_pretrained(model)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, fused=True)
        self._actor = ActorConfig(
            strategy="fsdp2", rollout_n=protocol.GROUP, use_dynamic_bsz=True, clip_ratio_high=protocol.CLIP_HIGH
        )
        self._pool = RolloutPool(self.ext.replay, seed)
        self._scheduler = PrefixScheduler(self.ext.prefix, protocol.PROMPTS, seed)
        self._problems, self._order = protocol.training_problems(task), protocol.shuffled_epochs(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._rng = np.random.default_rng([seed, 2])
        self._rows: dict[str, tuple[Row, float]] = {}  # with their weighted advantages
        self._keys = map(str, itertools.count())
        self._counts: Counter[str] = Counter()

    def step(self, step: int) -> Record:
        start, self._counts = time.process_time(), Counter()
        released = self._pool.expire(step)
        self._scheduler.expire(step)
        with torch.no_grad():
            policy = Policy(self.model)
        groups: list[Group] = []
        batch: list[Row] = []
        while missing := protocol.PROMPTS - len(batch) // protocol.GROUP:
            for group, rows in self._roll(policy, missing):
                groups.append(group)
                batch += rows if group.count.has_signal or not self.arm.filter_groups else []
            if self.arm.filter_groups and len(groups) >= 20 * protocol.PROMPTS:
                break
        fresh = self._store(batch, step)
        with_signal = [rollout for rollout in fresh if rollout.advantage]
        drawn = self._pool.draw(len(with_signal)) if self.ext.replay.enable else []
        trained = with_signal if self.ext.skip_zero_advantage else fresh
        scored = [self._rows[each.keys[0]][0] for each in trained] if self.ext.skip_unused_passes else batch
        self._counts["scored"] = sum(len(row.tokens) for row in scored)
        self.update(trained, drawn)
        admitted = with_signal if self.ext.replay.enable else []
        released += self._pool.admit(admitted)
        for key in {*released, *(each.keys[0] for each in fresh if not (each.advantage and admitted))}:
            del self._rows[key]
        record: Record = {**self._counts, "valid": sum(group.count.has_signal for group in groups)}
        if self.ext.prefix.enable:
            self._scheduler.observe(groups)
            record.update(self._scheduler.metrics())
        return {**record, "seconds": time.process_time() - start}

    def _roll(self, policy: Policy, count: int) -> list[tuple[Group, list[Row]]]:
        jobs = self._scheduler.take(count) if self.ext.prefix.enable else []
        starts = [(job.prompt_id, job.bucket, prefix) for job, prefix in jobs]
        starts += [(str(next(self._order)), None, Prefix()) for _ in range(count - len(jobs))]
        members = [
            [Row(self.task, self._problems[int(index)], prefix) for _ in range(protocol.GROUP)]
            for index, _, prefix in starts
        ]
        rollouts.run(policy, [row for rows in members for row in rows], self._generator)
        groups = []
        for (index, bucket, _), rows in zip(starts, members, strict=True):
            self._counts["generated"] += rows[0].shared + sum(len(row.tokens) - row.shared for row in rows)
            passed = [row.episode.passed for row in rows]
            groups.append((Group(index, passed, [row.trajectory for row in rows], bucket), rows))
        return groups

    def _store(self, batch: list[Row], step: int) -> list[Rollout]:
        """Those that thinning leaves in."""
        if not batch:
            return []
        rewards = torch.tensor([[float(row.episode.passed)] for row in batch])
        uids = np.arange(len(batch)) // protocol.GROUP
        advantages, _ = compute_grpo_outcome_advantage(rewards, torch.ones_like(rewards), uids)
        weights = [1.0] * len(batch)
        if ratio := self.ext.majority_ratio:
            groups = rewards.view(-1, protocol.GROUP).tolist()
            weights = [weight for scores in groups for weight in thin(scores, ratio, self._rng)]
        fresh = []
        for row, advantage, weight in zip(batch, advantages[:, 0].tolist(), weights, strict=True):
            if weight:
                self._rows[key := next(self._keys)] = row, advantage * weight
                fresh.append(Rollout([key], [len(row.tokens)], abs(advantage), born=step, nbytes=0, weight=weight))
        return fresh

    def update(self, fresh: list[Rollout], drawn: list[Rollout]) -> None:
        costs = [{rollout.keys[0]: rollout.lengths[0] for rollout in part} for part in (fresh, drawn)]
        if drawn or len(fresh) < protocol.PROMPTS * protocol.GROUP:
            places = arrange(costs[0], costs[1], Grid(protocol.MINI_BATCHES, ranks=1))
        else:
            places = list(costs[0])
        size = len(places) // protocol.MINI_BATCHES
        for _ in range(self.arm.ppo_epochs):
            for first in range(0, len(places), size):
                self._optimizer.zero_grad(set_to_none=False)
                if rows := [self._rows[key] for key in places[first : first + size] if key]:
                    self._counts["trained"] += sum(len(row.tokens) for row, _ in rows)
                    self._loss(rows).backward()
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
                self._optimizer.step()

    def _loss(self, rows: list[tuple[Row, float]]) -> torch.Tensor:
        tokens, live = padded([row.tokens for row, _ in rows]), padded([row.mask for row, _ in rows], 0)[:, 1:].bool()
        log_probs = Policy(self.model).logits(tokens[:, :-1], live).log_softmax(-1)
        log_probs = log_probs.gather(1, tokens[:, 1:][live][:, None]).T
        old = padded([row.log_probs for row, _ in rows], 0)[:, 1:][live][None].float()
        advantages = torch.tensor([advantage for _, advantage in rows])[:, None].expand_as(live)[live][None]
        return compute_policy_loss_vanilla(old, log_probs, advantages, torch.ones_like(old), config=self._actor)[0]


def train(task: Task, model: Path, arm: Arm, learning_rate: float, seed: int, least: int, most: int) -> list[Record]:
    """A record for step 0 and each later one: to the target, but for ``least`` to ``most`` steps."""
    loop = Loop(task, model, arm, learning_rate, seed)
    records: list[Record] = [{"score": score(task, loop.model, seed)}]
    has_arrived = False
    for step in range(1, most + 1):
        records.append(loop.step(step))
        if step == least or step % (protocol.EVALUATE_EVERY * (5 if has_arrived else 1)) == 0:
            records[-1]["score"] = score(task, loop.model, seed)
            has_arrived |= records[-1]["score"] >= protocol.TARGET
            if has_arrived and step >= least:
                break
    return records

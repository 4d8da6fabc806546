"""verl's own trainer and sampler, with the plugin if the config has it, on the paced servers and workers."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import transfer_queue as tq
from omegaconf import DictConfig
from verl.trainer.ppo.v1.trainer_base import PPOTrainer, get_trainer_cls
from verl.utils.tracking import Tracking

from clock.agents import Agents, PutRows
from clock.hardware import Model
from clock.mixes import Workload
from clock.results import Step
from clock.servers import Servers
from clock.timeline import Timeline
from clock.workers import Workers
from verl_ext.plugin.transfer import PARTITION

Storage = Callable[[DictConfig], AbstractContextManager[PutRows]]


def run(config: DictConfig, model: Model, workload: Workload, scale: int, storage: Storage) -> list[Step]:
    random.seed(config.data.seed)  # verl's router breaks ties with it
    timeline = Timeline()
    servers = Servers(config, model, timeline, scale)
    workers = Workers(config, model, timeline, servers.wait)
    steps: list[Step] = []

    def set_up(trainer: PPOTrainer) -> None:
        """Of verl's own set-up, all but what starts processes."""
        trainer._init_tokenizer()
        trainer._init_dataloader()
        trainer._init_dump_executor()
        trainer._init_resource_pool_mgr()
        trainer.actor_rollout_wg = workers
        trainer.llm_server_manager = trainer.checkpoint_manager = servers
        trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        trainer._load_checkpoint()

    def log(_: Any, data: dict[str, float], step: int) -> None:
        steps.append(ledger.close_step(step, data))

    with (
        storage(config) as put,
        mock.patch.object(PPOTrainer, "_setup", set_up),
        mock.patch.object(Tracking, "log", log),
        mock.patch("codetiming._timer.time", SimpleNamespace(perf_counter=timeline.time)),  # verl's timers
    ):
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
        trainer.init()
        agents = Agents(trainer.get_llm_client(), workload, config.actor_rollout_ref.rollout.n, timeline, scale, put)
        _pace_polls(trainer.replay_buffer, servers, agents, timeline)
        ledger = _Ledger(servers, workers, agents, timeline, scale)
        trainer.fit(agents)
        agents.close()
    timeline.close()
    return steps


def _pace_polls(sampler: Any, servers: Servers, agents: Agents, timeline: Timeline) -> None:
    """Polls that would find nothing new are left out. The others run while the servers do, so they cost no time."""
    sample = sampler.sample

    def wait_for_next_poll(partition_id: str, last_debug_time: float) -> float:
        while not agents.store():
            servers.wait(sampler.poll_interval)
        return last_debug_time

    def sample_aside(**kwargs: Any) -> Any:
        with timeline.off_the_driver():
            return sample(**kwargs)

    sampler._wait_for_next_poll, sampler.sample = wait_for_next_poll, sample_aside


class _Ledger:
    def __init__(self, servers: Servers, workers: Workers, agents: Agents, timeline: Timeline, scale: int) -> None:
        self._servers, self._workers, self._agents = servers, workers, agents
        self._timeline, self._scale = timeline, scale
        self._totals = self._read_totals()

    def _read_totals(self) -> dict[str, float]:
        return {
            "driver": self._timeline.driver_seconds,
            "generated": sum(each.generated for each in self._servers.replicas),
            "prefilled": sum(each.prefilled for each in self._servers.replicas),
            **{name: self._workers.totals[name] for name in ("scoring", "update", "scored", "trained")},
        }

    def close_step(self, number: int, metrics: dict[str, float]) -> Step:
        before, self._totals = self._totals, self._read_totals()
        with self._timeline.off_the_driver():
            waiting, stored = tq.kv_list(PARTITION)[PARTITION], self._agents.stored
            taken = [stored.pop(uid) for uid in list(stored) if uid not in waiting]
            with_signal = [each for each in taken if len(set(each.passes)) > 1]
            versions = Counter(token for each in with_signal for output in each.outputs for token in output.token_ids)
        return Step(
            *(round(metrics[f"timing_s/{name}"], 2) for name in ("step", "gen")),
            **{name: round(total - before[name], 2) for name, total in self._totals.items()},
            delivered=self._scale * sum(len(output.token_ids) for each in taken for output in each.outputs),
            groups=len(taken),
            with_signal=len(with_signal),
            too_old=int(metrics.get("training/off_policy/evicted_samples", 0)),
            lags=[self._scale * versions[number - 1 - lag] for lag in range(number - min(versions, default=number))],
        )

"""Mends how verl's engines save and resume."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from torch.optim.lr_scheduler import LambdaLR
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from verl_ext.plugin.checkpoint.resume import resume_folder


class ResumableEngines(PPOTrainer):
    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        # verl queues such a save with a name that megatron-core 0.18 has dropped. Nor does its V1 trainer ever finish
        # one, or mark the checkpoint as whole, under any engine.
        for key in ("actor_rollout_ref.actor.checkpoint.async_save", "critic.checkpoint.async_save"):
            if OmegaConf.select(config, key):
                OmegaConf.update(config, key, False)
                print(f"verl_ext: {key} does not work in this verl, so training waits for each save.", flush=True)
        super().__init__(config, *args, **kwargs)

    def _load_checkpoint(self) -> None:
        if resume_folder(self.config) is not None:
            groups = [self.actor_rollout_wg, *([self.critic_wg] if self.use_critic else [])]
            ranks = dict.fromkeys(rank for group in groups for rank in group.workers)
            ray.get([rank.__ray_call__.remote(_keep_schedules) for rank in ranks])
        super()._load_checkpoint()


def _keep_schedules(rank: Any) -> None:
    """The learning rate follows this job's settings, from where the checkpoint had got to.

    Left alone, Megatron starts its schedule again, and every engine keeps the checkpoint's peak rate.
    """
    for worker in rank.worker_dict.values():
        engine = getattr(getattr(worker, "actor", worker), "engine", None)
        scheduler = getattr(engine, "lr_scheduler", None)
        if engine and isinstance(scheduler, LambdaLR):
            engine.load_checkpoint = partial(_load_torch, engine.load_checkpoint, scheduler)
        elif engine and getattr(scheduler, "override_opt_param_scheduler", False):
            # verl's key of this name would also make the scheduler prefer the checkpoint's settings to the job's.
            engine.checkpoint_mananager.use_checkpoint_opt_param_scheduler = True
            engine.load_checkpoint = partial(_load_megatron, engine.load_checkpoint, scheduler)


def _load_torch(load: Callable, scheduler: LambdaLR, *args: Any, **kwargs: Any) -> None:
    peaks = scheduler.base_lrs
    load(*args, **kwargs)
    scheduler.base_lrs = peaks
    rates = [peak * factor(scheduler.last_epoch) for peak, factor in zip(peaks, scheduler.lr_lambdas, strict=True)]
    for group, peak, rate in zip(scheduler.optimizer.param_groups, peaks, rates, strict=True):
        group.update(initial_lr=peak, lr=rate)


def _load_megatron(load: Callable, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    groups = scheduler.optimizer.param_groups
    bounds = [{name: group[name] for name in ("max_lr", "min_lr") if name in group} for group in groups]
    load(*args, **kwargs)
    for group, own in zip(scheduler.optimizer.param_groups, bounds, strict=True):
        group.update(own)
    scheduler.step(0)

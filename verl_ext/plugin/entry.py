"""The entry point that verl loads in each of its processes. It stays light.

It leaves a job without ``ext`` alone, but for what our math reward must be told, so that a baseline is graded alike.
"""

from types import ModuleType
from typing import Any

from omegaconf import OmegaConf
from wrapt import when_imported

from verl_ext import __version__
from verl_ext.plugin.settings import RESOLVER, is_requested, register_arithmetic
from verl_ext.plugin.workers import AGENT_NAME
from verl_ext.plugin.workers.generation import telling_generation
from verl_ext.plugin.workers.grades import noting_grades
from verl_ext.tasks.swe import SWE_AGENT_NAME


@when_imported("verl.trainer.ppo.v1.trainer_base")
def _extend_trainers(module: ModuleType) -> None:
    """Mix our overrides into whichever trainer the job builds, so that its mode keeps its name and its class."""

    def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> object:
        if OmegaConf.is_dict(config) and is_requested(config):
            from verl_ext.plugin.driver.extension import extended

            cls = extended(cls)
        return object.__new__(cls)

    module.PPOTrainer.__new__ = staticmethod(new)


@when_imported("verl.experimental.agent_loop.agent_loop")
def _extend_agent_workers(module: ModuleType) -> None:
    module.AgentLoopWorker._compute_score = noting_grades(module.AgentLoopWorker._compute_score)
    module._agent_loop_registry[AGENT_NAME] = {"_target_": "verl_ext.plugin.workers.agent_loop.PrefixAgentLoop"}
    module._agent_loop_registry[SWE_AGENT_NAME] = {"_target_": "verl_ext.plugin.workers.swe_loop.SweAgentLoop"}


@when_imported("verl.experimental.reward_loop.reward_loop")
def _extend_reward_workers(module: ModuleType) -> None:
    module.RewardLoopWorker.compute_score = telling_generation(module.RewardLoopWorker.compute_score)


OmegaConf.register_new_resolver(RESOLVER, lambda: __version__, replace=True)
register_arithmetic()

"""Composes verl's real config, as ``main_ppo`` would."""

import hydra

from verl_ext.cpu.launch import cpu_arguments
from verl_ext.plugin.compose import compose

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))


def compose_config(*overrides):
    import verl  # noqa: F401  (loads the plugin)

    if "--config-name" in overrides:
        return compose(cpu_arguments(overrides))[0]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", cpu_arguments(overrides))

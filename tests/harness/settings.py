"""Composes verl's real config, as ``main_ppo`` would."""

from hydra import compose, initialize_config_module

from verl_ext.cpu.launch import cpu_arguments

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))


def compose_config(*overrides):
    import verl  # noqa: F401  (loads the plugin)

    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", cpu_arguments(overrides))

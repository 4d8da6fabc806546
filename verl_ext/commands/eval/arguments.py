"""Turns the arguments of ``verl-ext eval``, which may be a training run's own, into those of a validation."""

import os
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.errors import ExtError
from verl_ext.overrides import is_override, quote, values_by_key, with_defaults
from verl_ext.plugin.compose import compose, names_a_recipe
from verl_ext.plugin.settings import RECORDS_VARIABLE

RECORDS = "problems.jsonl"
_MODEL_PATH = "actor_rollout_ref.model.path"
_SAMPLING = "actor_rollout_ref.rollout.val_kwargs"
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"


def eval_arguments(
    model: str, suite: Sequence[Path], samples: int | None, out: Path, cpu: bool, overrides: Sequence[str]
) -> list[str]:
    """In rising order of rank: our defaults or the recipe's settings, the user's overrides, and ``_fixed``."""
    given, has_recipe = values_by_key(overrides), names_a_recipe(overrides)
    if given.get("trainer.resume_from_path", "null") != "null":
        raise ExtError("eval scores the checkpoint that MODEL names. Leave trainer.resume_from_path out.")
    fixed = {**_fixed(suite, out), **_model_settings(model, knows_base=has_recipe or _MODEL_PATH in given)}
    if samples is not None:
        fixed[f"{_SAMPLING}.n"] = samples
    defaults = {
        "trainer.logger": "[console]",
        "trainer.total_training_steps": 1_000_000,  # verl builds a learning-rate schedule, which must have a length
        "hydra.run.dir": quote(out / "hydra"),
        "algorithm.adv_estimator": "grpo",  # so that no critic is loaded
        **({} if has_recipe else _without_recipe(cpu)),
    }
    arguments = [*with_defaults(overrides, defaults), *(f"++{key}={value}" for key, value in fixed.items())]
    if "ext" not in given and not (has_recipe and _chooses_ext(arguments)):
        arguments.append("+ext=none")
    return arguments


def one_config(arguments: Sequence[str]) -> DictConfig:
    configs = compose(arguments)
    if len(configs) != 1:
        raise ExtError("eval runs one validation, so it takes no Hydra flag that prints the config or sweeps it.")
    return configs[0]


def _chooses_ext(arguments: Sequence[str]) -> bool:
    """Whether the recipe has an ``ext`` choice. If it has none, overrides of ``ext``'s keys would not compose."""
    kept = [each for each in arguments if not (is_override(each) and each.lstrip("+~").startswith("ext."))]
    section = one_config(kept).get("ext")
    return isinstance(section, DictConfig) and "plugin" in section.keys()  # noqa: SIM118 (`in` would resolve it)


def _fixed(suite: Sequence[Path], out: Path) -> dict[str, object]:
    """Whatever the arguments say, an evaluation doesn't train, deletes nothing, and writes only under ``out``."""
    files = f"[{','.join(quote(path.absolute()) for path in suite)}]"
    return {
        "trainer.val_only": True,
        "trainer.val_before_train": True,
        "trainer.resume_mode": "disable",
        "trainer.del_local_ckpt_after_load": False,
        "trainer.default_local_dir": quote(out / "checkpoints"),
        "trainer.validation_data_dir": quote(out / "generations"),
        f"{_VARIABLES}.VERL_FILE_LOGGER_PATH": quote(out / "metrics.jsonl"),
        f"{_VARIABLES}.{RECORDS_VARIABLE}": quote(out / RECORDS),
        "data.train_files": files,  # verl loads a training set even when it only validates
        "data.val_files": files,
    }


def _without_recipe(cpu: bool) -> dict[str, object]:
    return {
        "data.train_batch_size": 1,
        "data.max_prompt_length": 2048,
        "data.max_response_length": 512 if cpu else 8192,
        "reward.custom_reward_function.path": "pkg://verl_ext.tasks.math_reward",
        "actor_rollout_ref.actor.use_dynamic_bsz": True,
        f"{_SAMPLING}.n": 8,
        f"{_SAMPLING}.do_sample": True,
        f"{_SAMPLING}.temperature": 1.0,
        **({} if cpu else {"actor_rollout_ref.rollout.name": "vllm"}),
    }


def _model_settings(model: str, knows_base: bool) -> dict[str, object]:
    path = Path(model).absolute()
    if not (path / "actor").is_dir():
        if (path / "latest_checkpointed_iteration.txt").is_file():
            step = (path / "latest_checkpointed_iteration.txt").read_text().strip()
            return _model_settings(str(path / f"global_step_{step}"), knows_base)
        if model.startswith((".", os.sep)) and not path.is_dir():
            raise ExtError(f"{model} is not a folder.")
        return {_MODEL_PATH: quote(path if path.is_dir() else model)}
    for config in (path / "actor").rglob("config.json"):
        if any(config.parent.glob("model*.safetensors")):
            return {_MODEL_PATH: quote(config.parent)}
    if not knows_base:
        raise ExtError(
            f"{model} holds shards, and no whole model. Add the run's recipe, or {_MODEL_PATH}=<the model that the "
            "run started from>, and use the run's engine and number of GPUs."
        )
    return {
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": quote(path),
        "actor_rollout_ref.actor.checkpoint.load_contents": "[model]",
    }

"""The table that ``verl-ext check`` prints: what the job is, and what each of its steps will contain."""

import math

from omegaconf import DictConfig

from verl_ext.config import ExtConfig
from verl_ext.core.auto import THINNING, Auto
from verl_ext.core.prefix.scheduler import jobs_per_step
from verl_ext.core.rehearsal import rehearse
from verl_ext.core.replay.pool import most_rows
from verl_ext.core.update.layout import Grid
from verl_ext.plugin import fast
from verl_ext.plugin.checkpoint.resume import describe_start, resume_folder
from verl_ext.plugin.checkpoint.state_files import read_state
from verl_ext.plugin.checks.data_files import DataFiles
from verl_ext.plugin.checks.model_sizes import ModelSizes
from verl_ext.plugin.checks.parallelism import data_parallel_size, row_multiple, trainer_gpus
from verl_ext.plugin.checks.preflight import bypasses_old_log_probs, step_setup
from verl_ext.plugin.settings import is_requested


def describe_job(config: DictConfig, ext: ExtConfig, model: ModelSizes, data: DataFiles) -> dict[str, str]:
    actor, rollout, reward = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout, config.reward
    gpus = trainer_gpus(config)
    return {
        "This run": describe_start(config),
        "Methods": _methods(ext) or ("neither" if is_requested(config) else "neither: no +ext= was given"),
        "Engine": f"{actor.strategy} on {gpus} GPUs, {data_parallel_size(config)} data-parallel ranks; {rollout.name}",
        "Reward": f"{reward.reward_manager.name} manager, {reward.custom_reward_function.path or 'default function'}",
        "Model": f"{config.actor_rollout_ref.model.path}; {model.describe()}",
        "Data": data.describe_rows(),
        "Length": data.describe_length(),
        **({} if config.trainer.val_only else _describe_step(config, ext)),
    }


def _methods(ext: ExtConfig) -> str:
    methods = {
        "replay": ext.replay.enable,
        "prefix sampling": ext.prefix.enable,
        "skipping": ext.skip_zero_advantage,
        "skipped passes": ext.skip_unused_passes,
        "prompt memory": ext.prompts.enable,
        "thinning where it pays" if THINNING in ext.left_to_auto else "thinning": ext.majority_ratio,
    }
    return " and ".join(", ".join(name for name, is_on in methods.items() if is_on).rsplit(", ", 1))


def _describe_step(config: DictConfig, ext: ExtConfig) -> dict[str, str]:
    actor, n = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
    prompts = config.data.train_batch_size
    fresh, mini_batches = prompts * n, math.ceil(prompts / actor.ppo_mini_batch_size)
    lines = {
        "Fresh rows": f"{fresh:,} a step ({prompts:,} prompts x {n})",
        "Optimizer steps": f"{mini_batches * actor.ppo_epochs} a step, as in stock verl",
    }
    if ext.name == "fast":
        lines["Fast"] = fast.chosen(config)
    if ext.left_to_auto:
        auto, folder = Auto(ext), resume_folder(config)
        saved = folder and read_state(folder, None, config.transfer_queue.backend.SimpleStorage.num_data_storage_units)
        if saved and "auto" in saved.state["parts"]:
            auto.load_state_dict(saved.state["parts"]["auto"])
        lines["Auto"], ext = auto.explain(), auto.settings()
    if ext.prompts.enable:
        lines["Prompt memory"] = f"a prompt without signal sits out up to {ext.prompts.max_rest} epochs"
    if ext.majority_ratio:
        lines["Thinning"] = (
            f"a group trains its minority, and up to {ext.majority_ratio:g} times as many of its majority; "
            "the other counts are from before that"
        )
    if ext.prefix.enable:
        lines["Prefix jobs"] = f"up to {jobs_per_step(ext.prefix, prompts):,} of those prompts"
    if not ext.replay.enable:
        return lines
    grid = Grid(mini_batches, data_parallel_size(config), row_multiple(actor))
    for label, groups in (("If half signal", max(prompts // 2, 1)), ("If all signal", prompts)):
        metrics = rehearse(ext, step_setup(config), grid, groups)
        rows = " + ".join(f"{metrics[f'ext/rows/{kind}']:,} {kind}" for kind in ("fresh", "replayed", "padding"))
        lines[label] = f"{rows} rows; realised ratio {metrics['ext/replay/realised_ratio']:.3f}"
    pooled = int(most_rows(ext.replay, fresh))
    size = int(min(pooled * row_bytes(config), ext.replay.max_bytes or math.inf))
    lines["Pool"] = f"at most {pooled:,} rows and {size:,} bytes ({size / 2**30:.1f} GiB), if all are of full length"
    return lines


def row_bytes(config: DictConfig) -> int:
    """The tensors of a text row of full length. Ids and masks take 8 bytes a token; the rest take 4."""
    algorithm, rollout = config.algorithm, config.actor_rollout_ref.rollout
    recomputes = not bypasses_old_log_probs(config)
    has_reference = algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss
    floats = 4 + rollout.calculate_log_probs + recomputes + has_reference + algorithm.use_kl_in_reward
    floats += recomputes and algorithm.rollout_correction.rollout_is is not None
    every_token = 3 * 8 + 4 * (recomputes or has_reference)
    return every_token * (rollout.prompt_length + rollout.response_length) + (16 + 4 * floats) * rollout.response_length

"""What a training step will contain, worked out from the config alone."""

import math

from omegaconf import DictConfig

from verl_ext.config import ExtConfig
from verl_ext.core.auto import Auto
from verl_ext.core.prefix.scheduler import jobs_per_step
from verl_ext.core.rehearsal import rehearse
from verl_ext.core.replay.pool import most_rows
from verl_ext.core.update.layout import Grid
from verl_ext.plugin.checks.parallelism import data_parallel_size, row_multiple
from verl_ext.plugin.checks.preflight import bypasses_old_log_probs, step_setup


def forecast_step(config: DictConfig, ext: ExtConfig) -> dict[str, str]:
    actor, n = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
    prompts = config.data.train_batch_size
    fresh, mini_batches = prompts * n, math.ceil(prompts / actor.ppo_mini_batch_size)
    lines = {
        "Fresh rows": f"{fresh:,} a step ({prompts:,} prompts x {n})",
        "Optimizer steps": f"{mini_batches * actor.ppo_epochs} a step, as in stock verl",
    }
    if ext.left_to_auto:
        lines["Auto"] = Auto(ext).explain()
        ext = Auto(ext).settings()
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

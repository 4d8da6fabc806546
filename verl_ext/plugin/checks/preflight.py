"""Refuses, before a model loads, the settings under which a method would train wrongly or not at all."""

import os
from collections.abc import Iterator
from importlib.metadata import entry_points

from omegaconf import DictConfig, OmegaConf

from verl_ext.config import SWITCHES, ExtConfig
from verl_ext.core.auto import THINNING
from verl_ext.core.prefix.buckets import active_buckets, classify
from verl_ext.core.prefix.scheduler import jobs_per_step
from verl_ext.core.records import Setup
from verl_ext.core.replay.pool import most_rows
from verl_ext.core.signal import PassCount
from verl_ext.errors import ExtError
from verl_ext.io.memory_file import read_seed
from verl_ext.plugin.checkpoint.resume import resume_folder
from verl_ext.plugin.checks import loss_terms, seams
from verl_ext.plugin.settings import is_requested, read_ext

RATIO_FREE_LOSSES = ("gpg", "dro")
_GROUP_RELATIVE = ("grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg")
_NEEDS_SIBLINGS = (*_GROUP_RELATIVE, "gdpo", "reinforce_plus_plus_baseline")
_ACTOR = "actor_rollout_ref.actor"


def check_installation(config: DictConfig) -> None:
    allowed = os.environ.get("VERL_USE_EXTERNAL_PLUGINS", "auto")
    if allowed.strip().lower() != "auto" and "verl_ext" not in map(str.strip, allowed.lower().split(",")):
        raise ExtError(f"VERL_USE_EXTERNAL_PLUGINS={allowed} switches the plugin off. Unset it, or add verl_ext to it.")
    for plugin in entry_points(group="verl.plugins", name="verl_ext"):
        plugin.load()  # as verl does, but verl hides an error in it
    if is_requested(config):
        ext = read_ext(config)
        seams.check_seams(seams.uses_of(config, ext), ext.reviewed_seams)


def check(config: DictConfig) -> ExtConfig:
    """Return the job's ``ext`` settings, or raise one error that lists every conflict."""
    ext, _ = narrow(config, read_ext(config))
    if problems := list(_problems(config, ext)):
        raise ExtError("\n".join(problems))
    if ext.prompts.enable and ext.prompts.memory and resume_folder(config) is None:
        next(read_seed(ext.prompts.memory))
    return ext


def narrow(config: DictConfig, ext: ExtConfig) -> tuple[ExtConfig, dict[str, str]]:
    """Switch off what was left to ``auto`` and conflicts with the job. Also returns each such key's conflict."""
    narrowed, conflicts = ext.with_values({key: SWITCHES[key][False] for key in ext.left_to_auto}), {}
    for key in ext.left_to_auto:
        trial = narrowed.with_values({key: SWITCHES[key][True]})
        problems = sorted(set(_problems(config, trial)) - set(_problems(config, narrowed)))
        if not scores_decide(config):
            problems.append(f"It needs {_scores_alone(config)}.")
        if key == THINNING and ext.auto.generation_share is None and config.trainer.v1.trainer_mode == "separate_async":
            problems.append("In separate_async, verl's timers can't tell whether a quicker update would only wait.")
        if problems:
            conflicts[key] = problems[0].partition(". ")[0].removesuffix(".")
        else:
            narrowed = trial
    left = tuple(key for key in ext.left_to_auto if key not in conflicts)
    return narrowed.with_values({"left_to_auto": left}), conflicts


def _problems(config: DictConfig, ext: ExtConfig) -> Iterator[str]:
    yield from _general_problems(config, ext)
    if ext.replay.enable:
        yield from _replay_problems(config, ext)
    if ext.prefix.enable:
        yield from _prefix_problems(config, ext)
    for key, is_on in (("ext.prompts.enable", ext.prompts.enable), ("ext.skip_unused_passes", ext.skip_unused_passes)):
        if is_on and not scores_decide(config):
            yield f"{key}=true needs {_scores_alone(config)}. Set {key}=false."
    if ext.skip_unused_passes and OmegaConf.select(config, "algorithm.rollout_correction.rollout_is_batch_normalize"):
        yield (
            "algorithm.rollout_correction.rollout_is_batch_normalize=True takes a mean over all rows, but "
            "ext.skip_unused_passes=true computes no log-probs for some. Set one of them to false."
        )


def step_setup(config: DictConfig) -> Setup:
    from verl.utils.seqlen_balancing import calculate_workload

    return Setup(
        config.data.train_batch_size,
        config.actor_rollout_ref.rollout.n,
        scores_decide(config),
        calculate_workload,
        passes_whole_groups(config),
        needs_siblings=config.algorithm.adv_estimator in _NEEDS_SIBLINGS,
        flat_rows_have_loss=loss_terms.flat_rows_have_loss(config),
        entropy_needs_passes=not (bypasses_old_log_probs(config) or loss_terms.rollouts_give_entropy(config)),
    )


def scores_decide(config: DictConfig) -> bool:
    """Whether advantages come from a group's scores alone, so that equal scores give none."""
    return (
        config.algorithm.adv_estimator in _GROUP_RELATIVE
        and not config.algorithm.use_kl_in_reward
        and config.actor_rollout_ref.rollout.n > 1
    )


def bypasses_old_log_probs(config: DictConfig) -> bool:
    return bool((config.algorithm.rollout_correction or {}).get("bypass_mode"))


def passes_whole_groups(config: DictConfig) -> bool:
    """OPO's baseline weighs each rollout by its length, which rejection sampling cuts according to its log-probs."""
    correction = config.algorithm.rollout_correction or {}
    rejects = bool(correction.get("rollout_rs")) and not bypasses_old_log_probs(config)
    return config.algorithm.adv_estimator == "opo" and rejects


def _general_problems(config: DictConfig, ext: ExtConfig) -> Iterator[str]:
    if not config.trainer.use_v1:
        yield "trainer.use_v1=False selects verl's legacy trainer, which +ext= can't extend. Set trainer.use_v1=True."
    for key, is_on, off in (
        ("ext.replay.enable", ext.replay.enable, "false"),
        ("ext.skip_zero_advantage", ext.skip_zero_advantage, "false"),
        ("ext.prompts.enable", ext.prompts.enable, "false"),
        ("ext.majority_ratio", ext.majority_ratio is not None, "null"),
    ):
        if is_on and config.distillation.enabled:
            yield (
                f"{key} chooses rows by their advantage, but with distillation.enabled=True the teacher gives the "
                f"signal. Set {key}={off}."
            )
        leaves_rows_out = is_on and key in ("ext.skip_zero_advantage", "ext.majority_ratio")
        if leaves_rows_out and (term := loss_terms.unweighable_term(config)):
            yield f"Leaving rows out would change the weight of {term}. Set {key}={off}."
    megatron = config.actor_rollout_ref.actor.get("megatron")
    if (
        ext.changes_updates
        and megatron is not None
        and megatron.override_transformer_config.get("calculate_per_token_loss")
        and megatron.context_parallel_size > 1
        and not megatron.dynamic_context_parallel
    ):
        yield (
            f"{_ACTOR}.megatron.override_transformer_config.calculate_per_token_loss with context parallelism rounds "
            "each micro-batch's token count down, which scales the gradient. Set it to False."
        )
    if not (ext.replay.enable or ext.prefix.enable or ext.prompts.enable):
        return
    if config.skip.rollout_tq.enable:
        yield "skip.rollout_tq.enable=True reuses cached batches, which the plugin can't follow. Set it to False."
    backend = config.transfer_queue.backend.storage_backend
    if backend != "SimpleStorage" and config.trainer.save_freq > 0:
        yield (
            f"transfer_queue.backend.storage_backend={backend} can't checkpoint the pool or waiting prompts. "
            "Use SimpleStorage, or set trainer.save_freq=-1."
        )


def _replay_problems(config: DictConfig, ext: ExtConfig) -> Iterator[str]:
    from verl.trainer.ppo.utils import need_critic

    if need_critic(config):
        yield (
            f"Replay can't be used with a critic (critic.enable={config.critic.enable}, "
            f"algorithm.adv_estimator={config.algorithm.adv_estimator}): a stored advantage would belong to an old "
            "critic. Set algorithm.adv_estimator=grpo and critic.enable=False, or use +ext=prefix."
        )
    policy_loss = config.actor_rollout_ref.actor.policy_loss
    if policy_loss.loss_mode in RATIO_FREE_LOSSES:
        yield (
            f"{_ACTOR}.policy_loss.loss_mode={policy_loss.loss_mode} has no importance ratio, so it would treat "
            "replayed rows as fresh. Set it to vanilla, or use +ext=prefix."
        )
    if (
        policy_loss.loss_mode == "bypass_mode"
        and OmegaConf.select(policy_loss, "rollout_correction.loss_type") == "reinforce"
        and OmegaConf.select(policy_loss, "rollout_correction.rollout_is") is None
    ):
        yield (
            f"{_ACTOR}.policy_loss.rollout_correction.loss_type=reinforce has no importance ratio, so it would treat "
            "replayed rows as fresh. Set it to ppo_clip, or set rollout_is beside it."
        )
    backend = config.transfer_queue.backend
    storage = backend.SimpleStorage.total_storage_size
    batch_rows = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
    pool_rows = int(most_rows(ext.replay, batch_rows))
    needed = pool_rows + 2 * batch_rows
    if backend.storage_backend == "SimpleStorage" and storage is not None and storage < needed:
        yield (
            f"transfer_queue.backend.SimpleStorage.total_storage_size={storage} can't hold a pool of {pool_rows} rows "
            f"and two batches. Raise it to {needed} or more, or lower ext.replay.capacity."
        )


def _prefix_problems(config: DictConfig, ext: ExtConfig) -> Iterator[str]:
    rollout, actor, prefix = config.actor_rollout_ref.rollout, config.actor_rollout_ref.actor, ext.prefix
    if rollout.n < 4:
        yield (
            f"actor_rollout_ref.rollout.n={rollout.n} is too small for prefix sampling: no group can be skewed. "
            "Set it to 4 or more, or use +ext=replay."
        )
    else:
        reachable = {classify(PassCount(k, rollout.n), prefix) for k in range(rollout.n)} - {None}
        for is_hard, key in ((True, "hard_below"), (False, "easy_above")):
            side = {bucket for bucket in active_buckets(prefix) if bucket.is_hard == is_hard}
            if side and not side & reachable:
                yield (
                    f"With ext.prefix.{key}={getattr(prefix, key)}, no group of {rollout.n} can fall on that side. "
                    "Move it toward 0.5, or switch the side off with ext.prefix.sides."
                )
    if jobs_per_step(prefix, config.data.train_batch_size) < 1:
        yield (
            f"ext.prefix.max_share={prefix.max_share} of data.train_batch_size={config.data.train_batch_size} "
            "is less than one prompt. Raise one of them."
        )
    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        yield (
            f"{_ACTOR}.loss_agg_mode=seq-mean-token-sum-norm would divide by a width that includes the prefix. "
            f"Set {_ACTOR}.loss_scale_factor, usually to data.max_response_length."
        )
    if manager := rollout.agent.get("agent_loop_manager_class"):
        from verl.trainer.ppo.v1 import AgentLoopManagerTQ
        from verl.utils.import_utils import load_class_from_fqn

        if not issubclass(load_class_from_fqn(manager), AgentLoopManagerTQ):
            yield (
                f"actor_rollout_ref.rollout.agent.agent_loop_manager_class={manager} does not run verl's agent loops, "
                "so it can't be given a prefix. Derive it from AgentLoopManagerTQ, or use +ext=replay."
            )


def _scores_alone(config: DictConfig) -> str:
    algorithm = config.algorithm
    return (
        f"advantages that come from a group's scores alone, unlike those of algorithm.adv_estimator="
        f"{algorithm.adv_estimator}, algorithm.use_kl_in_reward={algorithm.use_kl_in_reward} and "
        f"actor_rollout_ref.rollout.n={config.actor_rollout_ref.rollout.n}"
    )

"""The jobs that the clock compares, as overrides of the math recipes. Those without ``ext=`` have no plugin."""

_RECOMPUTE = "actor_rollout_ref.actor.megatron.override_transformer_config.recompute"
_ASYNC = "trainer.v1.trainer_mode=colocate_async"
_BYPASS = "algorithm.rollout_correction.bypass_mode=true"
_WEIGHTS = "algorithm.rollout_correction.rollout_is=token"

_ROLLOUT_GPUS = {"32b": (4, 8), "14b": (2, 4)}
"""Before and after the recipes were tuned."""
_RECOMPUTED_LAYERS = {"32b": {"16k": 1, "32k": 12}, "14b": {"16k": 8, "32k": 28}}
"""The recipes' own, stated here so that the stored results keep their meaning."""
_FILTERED = {"hard_16k": (96, 256), "hard_32k": (64, 192), "easy_32k": (8, 384)}
"""The filter's batch, which takes about 256 prompts to fill, and the best of 192, 256 and 384 prompts in flight."""

UNBALANCED = "skip_unbalanced"
"""It gives every rank equally many rows, as the plugin does where it can't balance them by tokens."""
TUNED_STOCK = ("filter_bypass", "filter_with_pass")
"""On each mix, the better of these is the best stock verl."""
MAIN = ("untuned", "stock", "auto", "fast", *TUNED_STOCK)
LADDER = ("untuned", "rollout_tp", "stock", UNBALANCED, "skip", "auto", "fast")
"""Each adds one change to the one before."""


def arms(model: str, mix: str) -> dict[str, list[str]]:
    before, after = (f"parallel.rollout={gpus}" for gpus in _ROLLOUT_GPUS[model])
    every_layer = [f"{_RECOMPUTE}_method=uniform", f"{_RECOMPUTE}_num_layers=1"]
    recipe = [after, f"{_RECOMPUTE}_method=block", f"{_RECOMPUTE}_num_layers={_RECOMPUTED_LAYERS[model][mix[-3:]]}"]
    batch, in_flight = _FILTERED[mix]
    filtered = [
        *(*recipe, _ASYNC, "trainer.v1.sampler.max_off_policy_strategy=wait"),
        *("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=reward"),
        *(f"data.train_batch_size={batch}", f"actor_rollout_ref.actor.ppo_mini_batch_size={batch // 4}"),
        f"trainer.v1.colocate_async.num_warmup_batches={(in_flight - batch + 0.5) / batch:.4f}",
    ]
    return {
        "untuned": [before, *every_layer],
        "untuned_async": [before, *every_layer, _ASYNC],
        "rollout_tp": [after, *every_layer],
        "stock": recipe,
        "filter_bypass": [*filtered, _BYPASS],
        "filter_with_pass": [*filtered, _WEIGHTS],
        UNBALANCED: [*recipe, "ext=skip"],
        "skip": [*recipe, "ext=skip"],
        "auto": [*recipe, "ext=auto"],
        "fast": [*recipe, "ext=fast"],
        "fast_thinned": [*recipe, "ext=fast", "ext.majority_ratio=1"],
        "replay": [*recipe, "ext=replay", "ext.replay.warmup_steps=0"],
    }


def steps_of(overrides: list[str]) -> int:
    """An asynchronous run needs time to settle. A step of the filter's takes two batches of prompts."""
    if _ASYNC not in overrides and "ext=fast" not in overrides:
        return 8
    return 12 if "algorithm.filter_groups.enable=true" in overrides else 18

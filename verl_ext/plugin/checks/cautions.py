"""Settings that are accepted, but do nothing, or less than their user may think."""

from collections.abc import Iterator

from omegaconf import DictConfig

from verl_ext.choices import CHOICES, configure
from verl_ext.config import ExtConfig
from verl_ext.plugin import fast
from verl_ext.plugin.checks.preflight import narrow, passes_whole_groups
from verl_ext.plugin.settings import is_requested, read_ext

_ALWAYS_READ = {"enable", "success_key", "success_threshold"}


def cautions(config: DictConfig, ext: ExtConfig) -> Iterator[str]:
    n = config.actor_rollout_ref.rollout.n
    if ext.name == "fast":
        yield from fast.cautions(config)
    for key, conflict in narrow(config, read_ext(config))[1].items() if is_requested(config) else ():
        yield f"auto leaves ext.{key} off. {conflict}."
    if ext.majority_ratio is not None and "majority_ratio" not in ext.left_to_auto and ext.majority_ratio > n - 2:
        yield f"ext.majority_ratio={ext.majority_ratio:g} does nothing: it keeps every rollout of a group of {n}."
    if ext.skip_unused_passes and ext.majority_ratio and passes_whole_groups(config):
        yield (
            "ext.skip_unused_passes=true skips only whole groups here: under OPO with rejection sampling, a rollout's "
            "advantage depends on the log-probs of siblings that are thinned out."
        )
    if ext.skip_unused_passes and not ext.leaves_rows_out and "skip_unused_passes" not in ext.left_to_auto:
        yield (
            "ext.skip_unused_passes=true does nothing, because every row is trained on. "
            "Set ext.skip_zero_advantage=true or ext.majority_ratio too."
        )
    if ext.auto.generation_share is not None and "majority_ratio" not in ext.left_to_auto:
        yield "ext.auto.generation_share does nothing, because ext.majority_ratio is not left to auto."
    if ext.audit and not (ext.replay.enable or ext.prefix.enable):
        yield "ext.audit=true has no prefixed or replayed row to check, because both methods are off."
    chosen = configure(ext.name if ext.name in CHOICES else "none").model_dump()
    for section in ("replay", "prefix", "prompts"):
        values = getattr(ext, section).model_dump()
        for name in sorted(values.keys() - _ALWAYS_READ) if not values["enable"] else ():
            if values[name] != chosen[section][name]:
                yield f"ext.{section}.{name} does nothing, because ext.{section}.enable is false."

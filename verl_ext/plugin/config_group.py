"""The Hydra group behind ``+ext=``, the checks that it brings, and the resolvers of the launcher and the recipes."""

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from verl_ext.choices import CHOICES, configure
from verl_ext.config import AUTO
from verl_ext.errors import ExtError
from verl_ext.plugin import fast  # noqa: F401  (it takes part in each composition)
from verl_ext.plugin.settings import RESOLVER, register_arithmetic


def trainer_share(nodes: int, gpus_per_node: int | None = None, *, _root_: DictConfig) -> int:
    """The nodes of an allocation that are left to the trainer by the servers that have GPUs of their own.

    The launcher gives this as ``trainer.nnodes``. The number takes its place when ``main_ppo`` validates the config,
    because Ray's processes load no Hydra plugin."""
    width, reward = _root_.trainer.n_gpus_per_node, _root_.reward.reward_model
    pools = [
        _root_.actor_rollout_ref.rollout,
        *([reward] if reward.enable_resource_pool else []),
        *([_root_.distillation] if _root_.distillation.enabled else []),
    ]
    total, taken = nodes * (gpus_per_node or width), sum(pool.nnodes * pool.n_gpus_per_node for pool in pools)
    if not 0 < width <= total - taken:
        raise ExtError(
            f"The allocation has {total} GPUs, and separate rollout, reward and teacher servers take {taken}. That "
            f"leaves no node for trainer.n_gpus_per_node={width}. Ask for more nodes, or override that key."
        )
    _root_.trainer.nnodes = share = min(nodes, (total - taken) // width)
    return share


def default_choice(choice: str, *, _root_: DictConfig) -> str:
    """A recipe's ``ext``. Hydra asks for it last, with the choices made so far, and would hide an exception's text."""
    if added := _root_.get("ext"):
        raise SystemExit(f"verl_ext: a recipe has a choice of ext already. Leave the plus out: ext={added}")
    return choice


def store_group() -> None:
    register_arithmetic()
    OmegaConf.register_new_resolver("verl_ext_default", default_choice, replace=True)
    OmegaConf.register_new_resolver("verl_ext_trainer_share", trainer_share, replace=True)
    for choice in CHOICES:
        ext = configure(choice)
        values = ext.with_values(dict.fromkeys(ext.left_to_auto, AUTO)).model_dump(warnings=False)
        node = OmegaConf.create(
            {
                "ext": {**values, "plugin": f"${{{RESOLVER}:}}"},
                "hydra": {"callbacks": {"verl_ext": {"_target_": f"{__name__}.StartupChecks"}}},
            }
        )
        # Hydra would answer a misspelt key by suggesting a "+". Let it through, to be refused with a better remedy.
        OmegaConf.set_struct(node.ext, False)
        ConfigStore.instance().store(group="ext", name=choice, node=node, package="_global_", provider="verl_ext")


class StartupChecks(Callback):
    """Runs before ``main_ppo`` starts Ray. Hydra would turn an exception into a warning, so this exits instead."""

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            from verl_ext.plugin.checks.examine import examine

            for note in examine(config, is_starting=True)[1]:
                print(f"verl_ext: {note}", flush=True)
        except ExtError as error:
            raise SystemExit(f"verl_ext: {error}") from None
        except Exception as error:
            raise SystemExit(f"verl_ext: the start-up checks could not run: {error!r}") from error

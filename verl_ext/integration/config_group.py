"""The Hydra group behind ``+ext=``, and the checks that it brings into the launching process."""

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from verl_ext.config import ExtConfig, parse_config
from verl_ext.errors import ExtError

METHODS_BY_CHOICE = {"replay": {"replay"}, "prefix": {"prefix"}, "both": {"replay", "prefix"}, "none": set()}

RESOLVER = "verl_ext_must_be_installed_on_every_node"
"""``ext.plugin`` calls this resolver, which exists only where verl has loaded the plugin. verl resolves the whole
config before it builds a trainer, so on a node without the plugin the job fails, and the error quotes this name."""


def store_group() -> None:
    for choice, methods in METHODS_BY_CHOICE.items():
        values = ExtConfig(name=choice).model_dump()
        for method in methods:
            values[method]["enable"] = True
        node = OmegaConf.create(
            {
                "ext": {**values, "plugin": f"${{{RESOLVER}:}}"},
                "hydra": {"callbacks": {"verl_ext": {"_target_": f"{__name__}.StartupChecks"}}},
            }
        )
        # Hydra would answer a misspelt key by suggesting a "+". Let it through, to be refused with a better remedy.
        OmegaConf.set_struct(node.ext, False)
        ConfigStore.instance().store(group="ext", name=choice, node=node, package="_global_", provider="verl_ext")


def is_requested(config: DictConfig) -> bool:
    """Whether the job's config speaks to this plugin, rightly or wrongly."""
    section = config.get("ext")
    if isinstance(section, DictConfig):
        return not {"plugin", *ExtConfig.model_fields}.isdisjoint(section.keys())
    return isinstance(section, str)


def read_ext(config: DictConfig) -> ExtConfig:
    section = config.get("ext")
    if not isinstance(section, DictConfig) or "plugin" not in section:
        raise ExtError("ext is set, but not through its config group. Add +ext=replay, +ext=prefix or +ext=both.")
    values: Any = OmegaConf.to_container(section, resolve=True)
    del values["plugin"]
    return parse_config(values)


class StartupChecks(Callback):
    """Runs before ``main_ppo`` starts Ray. Hydra would turn an exception into a warning, so this exits instead."""

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            from verl_ext.integration.preflight import check, check_installation

            check_installation()
            check(config)
        except ExtError as error:
            raise SystemExit(f"verl_ext: {error}") from None
        except Exception as error:
            raise SystemExit(f"verl_ext: the start-up checks could not run: {error!r}") from error

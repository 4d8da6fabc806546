"""The Hydra group behind ``+ext=``, and the checks that it brings into the launching process."""

import os
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from verl_ext.choices import CHOICES, configure
from verl_ext.config import AUTO
from verl_ext.errors import ExtError
from verl_ext.integration.settings import RESOLVER
from verl_ext.integration.startup.resume import MARKER


def default_choice(recipe: str) -> str:
    """A recipe's choice when none is given. A run's folder is named after it, so one begun as thin_gate stays so."""

    def has_started(choice: str) -> bool:
        return os.path.exists(os.path.join(os.environ.get("RUNS_DIR", "checkpoints"), f"{recipe}-{choice}", MARKER))

    return "thin_gate" if has_started("thin_gate") and not has_started("auto") else "auto"


def store_group() -> None:
    OmegaConf.register_new_resolver("verl_ext_default_choice", default_choice, replace=True)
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
            from verl_ext.integration.startup.preflight import check, check_installation

            check_installation()
            check(config)
        except ExtError as error:
            raise SystemExit(f"verl_ext: {error}") from None
        except Exception as error:
            raise SystemExit(f"verl_ext: the start-up checks could not run: {error!r}") from error

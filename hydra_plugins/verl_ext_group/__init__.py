"""Hydra imports this by itself, so ``+ext=`` is understood even where verl does not load the plugin."""

from verl_ext.plugin.config_group import store_group

store_group()

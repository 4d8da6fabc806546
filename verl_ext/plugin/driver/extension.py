"""Puts our overrides in front of the trainer class that a job chose."""

import functools

from verl_ext.plugin.checkpoint.engines import ResumableEngines
from verl_ext.plugin.driver.evaluation import RecordedValidation
from verl_ext.plugin.driver.fields import NarrowPasses
from verl_ext.plugin.driver.lifecycle import Lifecycle
from verl_ext.plugin.driver.trainer import ExtTrainer
from verl_ext.plugin.driver.validation import WholeValidation
from verl_ext.plugin.driver.watchdog import WatchedWorkers

OVERRIDES = (Lifecycle, ResumableEngines, RecordedValidation, WholeValidation, WatchedWorkers, ExtTrainer, NarrowPasses)
"""Outermost first."""


@functools.cache
def extended(stock: type) -> type:
    return stock if issubclass(stock, ExtTrainer) else type(f"Ext{stock.__name__}", (*OVERRIDES, stock), {})

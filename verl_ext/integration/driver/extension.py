"""Puts our overrides in front of the trainer class that a job chose."""

import functools

from verl_ext.integration.driver.engines import ResumableEngines
from verl_ext.integration.driver.evaluation import RecordedValidation
from verl_ext.integration.driver.fields import NarrowPasses
from verl_ext.integration.driver.lifecycle import Lifecycle
from verl_ext.integration.driver.trainer import ExtTrainer
from verl_ext.integration.driver.validation import WholeValidation
from verl_ext.integration.driver.watchdog import WatchedWorkers

OVERRIDES = (Lifecycle, ResumableEngines, RecordedValidation, WholeValidation, WatchedWorkers, ExtTrainer, NarrowPasses)
"""Outermost first."""


@functools.cache
def extended(stock: type) -> type:
    return stock if issubclass(stock, ExtTrainer) else type(f"Ext{stock.__name__}", (*OVERRIDES, stock), {})

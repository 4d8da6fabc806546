"""Puts our overrides in front of the trainer class that a job chose."""

import functools

from verl_ext.integration.driver.evaluation import RecordedValidation
from verl_ext.integration.driver.lifecycle import Lifecycle
from verl_ext.integration.driver.trainer import ExtTrainer
from verl_ext.integration.driver.validation import WholeValidation

OVERRIDES = (Lifecycle, RecordedValidation, WholeValidation, ExtTrainer)
"""Outermost first."""


@functools.cache
def extended(stock: type) -> type:
    return stock if issubclass(stock, ExtTrainer) else type(f"Ext{stock.__name__}", (*OVERRIDES, stock), {})

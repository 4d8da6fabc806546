"""Reads a run's metrics from any of verl's loggers. Nothing here uses the network."""

from verl_ext.io.logs.metrics import Metrics, resumed_at, series, weighted_mean
from verl_ext.io.logs.restarts import Run
from verl_ext.io.logs.runs import find_runs, read_metrics

__all__ = ["Metrics", "Run", "find_runs", "read_metrics", "resumed_at", "series", "weighted_mean"]

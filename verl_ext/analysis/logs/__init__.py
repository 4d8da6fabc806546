"""Reads a run's metrics from any of verl's loggers. Nothing here uses the network."""

from verl_ext.analysis.logs.metrics import Metrics, series, weighted_mean
from verl_ext.analysis.logs.runs import Run, find_runs, read_metrics

__all__ = ["Metrics", "Run", "find_runs", "read_metrics", "series", "weighted_mean"]

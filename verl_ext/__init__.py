"""Rollout replay and prefix sampling for verl."""

__version__ = "0.1.0"

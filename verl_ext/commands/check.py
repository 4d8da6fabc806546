"""``verl-ext check``: whether a job would run, and what it would train on."""

from collections.abc import Sequence

from verl_ext.plugin.checks.examine import describe
from verl_ext.plugin.compose import compose


def run_check(arguments: Sequence[str]) -> None:
    for config in compose(arguments):
        print("\n".join(describe(config)))

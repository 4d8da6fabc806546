"""``verl-ext check``: whether a job would run, and what it would train on."""

import atexit
import gc
from collections.abc import Sequence

from verl_ext.plugin.checks.examine import examine
from verl_ext.plugin.compose import compose


def run_check(arguments: Sequence[str]) -> None:
    # Importing torch and verl makes millions of objects. Collecting them, then and at exit, would take seconds.
    gc.set_threshold(200_000, 10, 10)
    atexit.register(gc.freeze)
    for config in compose(arguments):
        table, notes = examine(config)
        print(*(f"{name + ':':18}{text}" for name, text in table.items()), *notes, sep="\n")

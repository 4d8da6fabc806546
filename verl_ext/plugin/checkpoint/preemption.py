"""How a launcher asks a running job to save and stop. Both sides see one file system."""

import os
from pathlib import Path

from verl_ext.plugin.checkpoint.resume import STOP_VARIABLE as VARIABLE


def stop_requested() -> bool:
    return VARIABLE in os.environ and os.path.exists(os.environ[VARIABLE])


def acknowledge_stop() -> None:
    """Tells the launcher that the job ends because it was asked to, with work left to do."""
    Path(f"{os.environ[VARIABLE]}.seen").touch()


def report_save() -> None:
    """Tells the launcher, if there is one, that a restart would not begin where this start did."""
    if VARIABLE in os.environ:
        Path(f"{os.environ[VARIABLE]}.saved").touch()

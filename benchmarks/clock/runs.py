"""Makes the clock's runs that a file of results lacks."""

import contextlib
import gc
import io
import tempfile
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from clock import arms, jobs, results, storage, trainer
from clock.hardware import MODELS
from clock.mixes import MIXES, Workload
from clock.results import Run
from verl_ext.core.update import plan
from verl_ext.core.update.layout import arrange

STORAGES = {"memory": storage.in_memory, "ray": storage.on_ray}


def make(runs: Iterable[Run], data: Path, path: Path, steps: int | None) -> None:
    gc.freeze()  # with torch loaded, each full collection would take longer than a step
    for run in runs:
        if run in results.load(path):
            continue
        overrides, mix = arms.arms(run.model, run.mix)[run.arm], MIXES[run.mix]
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            if run.arm == arms.UNBALANCED:
                stack.enter_context(mock.patch.object(plan, "balance", lambda costs, grid: arrange(costs, {}, grid)))
            jobs.write_model(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
            config = jobs.configure(run.model, mix, overrides, steps or arms.steps_of(overrides), folder)
            made = trainer.run(config, MODELS[run.model], Workload(data, mix), run.scale, STORAGES[run.storage])
        results.save(path, run, overrides, made)
        summary = results.summarise(made)
        print(*run, f"{summary.seconds:.0f} s:", *(f"{each:.1f}" for each in summary), flush=True)

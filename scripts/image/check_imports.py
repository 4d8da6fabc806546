"""Imports what a job imports, so that a broken image fails in its build, and not after the queue and the model load.

    python scripts/image/check_imports.py

verl turns an engine's failed import into a warning, and imports Megatron-Bridge only as the model starts, so
``import verl`` shows little. With a GPU, this also loads the compiled kernels.
"""

import importlib
import sys
import traceback
from collections.abc import Iterable
from contextlib import nullcontext
from importlib.metadata import distributions

import torch
from no_transformer_engine import no_transformer_engine

EVERY_JOB = (
    "verl.trainer.main_ppo",
    "verl.trainer.ppo.v1",
    "verl.workers.engine_workers",
    "verl.workers.engine.fsdp",
    "verl_ext.cli",
    "verl_ext.plugin.entry",
    "verl_ext.plugin.driver.extension",
    "verl_ext.plugin.workers.agent_loop",
    "verl_ext.plugin.workers.swe_loop",
    "verl_ext.tasks.math_reward",
    "verl_ext.tasks.math.grader",
    "verl_ext.tasks.swe.sandbox.backends",
    "swebench.harness.grading",
)
# By the package that the base must have for them.
BACK_ENDS = {
    "vllm": ("verl.workers.rollout.vllm_rollout.vllm_async_server", "verl.workers.rollout.vllm_rollout.vllm_rollout"),
    "megatron-core": ("verl.workers.engine.megatron",),
    "megatron-bridge": ("verl.models.mcore.bridge", "megatron.bridge.training.utils.config_utils"),
}
KERNELS = {"flash-attn": ("flash_attn",), "transformer-engine": ("transformer_engine.pytorch",)}


def modules_to_import(has_gpu: bool) -> list[str]:
    names = list(EVERY_JOB)
    for package, modules in (BACK_ENDS | KERNELS).items():
        if not any(distributions(name=package)):
            print(f"not installed: {package}, so a job that needs it won't start")
        elif package in KERNELS and not has_gpu:
            print(f"not checked without a GPU: {package}")
        else:
            names += modules
    return names


def failures(names: Iterable[str], has_gpu: bool) -> list[str]:
    failed = []
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            if not has_gpu and "libcuda.so" in f"{error} {error.__cause__}":
                print(f"not checked without a GPU: {name}")
            else:
                traceback.print_exc()
                failed.append(f"{name} does not import: {error!r}")
        else:
            print(f"imported: {name}")
    return failed


def main() -> None:
    has_gpu = torch.cuda.is_available()
    with nullcontext() if has_gpu else no_transformer_engine():
        if failed := failures(modules_to_import(has_gpu), has_gpu):
            sys.exit("\n".join(failed))
        from verl_ext.errors import ExtError
        from verl_ext.plugin.checks.seams import SEAMS, check_seams

        try:
            check_seams(SEAMS, reviewed=[])
        except ExtError as error:  # the base has a team's own verl, and each job is checked for what it uses
            print(f"Some jobs will be refused with this: {error}")


if __name__ == "__main__":
    main()

"""Looks for what a job needs: on this machine, or on each node of the Ray cluster at ``RAY_ADDRESS``."""

import glob
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from importlib.metadata import distributions, version
from importlib.util import find_spec
from typing import Any, NamedTuple

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_ext.errors import ExtError
from verl_ext.plugin.checks.findings import Caution, Finding, Need, Refusal
from verl_ext.plugin.checks.parallelism import trainer_gpus

_PACKAGES = ("verl-ext", "verl", "TransferQueue")
_REPLY_SECONDS = 120


class Survey(NamedTuple):
    findings: list[Finding]
    gpu_bytes: float | None
    """Of the smallest GPU that was seen."""
    summary: str


def survey_here(needs: Sequence[Need], is_the_node: bool) -> Survey:
    met, sizes = _inspector(needs)()
    kind, text = (Refusal, "") if is_the_node else (Caution, " here. The job will stop if its nodes lack it too")
    missing = [need for need, is_met in zip(needs, met, strict=True) if not is_met]
    summary = "this machine alone" if is_the_node else "not checked: RAY_ADDRESS is not set"
    return Survey(
        [kind(f"{need.what} is missing{text}. {need.remedy}") for need in missing], min(sizes, default=None), summary
    )


def survey_nodes(config: DictConfig, needs: Sequence[Need]) -> Survey:
    """Each node must meet the needs, and have the versions that this machine has."""
    pins = [f"{name}=={own.version}" for name in _PACKAGES for own in distributions(name=name)]
    needs = [*(Need("version", (pin,), pin, "Install the same on every node.") for pin in pins), *needs]
    try:
        replies = _ask_nodes(config, _inspector(needs))
    except (ConnectionError, TypeError, ValueError, ray.exceptions.RayError) as error:
        raise ExtError(
            f"Can't ask the nodes at RAY_ADDRESS={os.environ['RAY_ADDRESS']}, in ray_kwargs.ray_init.runtime_env and "
            f"within VERL_EXT_WAIT_SECONDS: {error}"
        ) from None
    problems = [
        f"{need.what} is missing on {'every node' if len(nodes) == len(replies) else ', '.join(nodes)}. {need.remedy}"
        for index, need in enumerate(needs)
        if (nodes := [name for name, (met, _) in replies.items() if not met[index]])
    ]
    size = min((size for _, sizes in replies.values() for size in sizes), default=None)
    return Survey([*map(Refusal, problems)], size, f"{len(replies)}, all with verl-ext {version('verl-ext')}")


def _ask_nodes(config: DictConfig, function: Callable) -> dict[str, Any]:
    """Waits for the job's GPUs to join, if asked to. Then runs the function on each node, in the job's environment."""
    rollout, wait = config.actor_rollout_ref.rollout, float(os.environ.get("VERL_EXT_WAIT_SECONDS", 0))
    gpus = trainer_gpus(config) + rollout.nnodes * rollout.n_gpus_per_node
    settings: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
    runtime_env = {key: value for key, value in (settings.get("runtime_env") or {}).items() if value is not None}
    with ray.init(os.environ["RAY_ADDRESS"], runtime_env=runtime_env, logging_level="ERROR", log_to_driver=False):
        deadline = time.monotonic() + wait
        while (found := ray.cluster_resources().get("GPU", 0)) < gpus:
            if time.monotonic() >= deadline:
                raise ExtError(f"The job needs {gpus} GPUs, and Ray has {found:g}. Check trainer.nnodes.")
            time.sleep(1)
        task, pending = ray.remote(function).options, {}
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):  # verl places nothing on a head that offers no CPUs
                there = task(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
                pending[f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"] = there.remote()
        return dict(zip(pending, ray.get(list(pending.values()), timeout=max(wait, _REPLY_SECONDS)), strict=True))


def _inspector(needs: Sequence[Need]) -> Callable[[], tuple[list[bool], list[int]]]:
    """A function that says whether a machine meets each need, and gives its GPUs' sizes in bytes.

    It is nested, so that a node needs no plugin to run it."""
    wanted = [(need.kind, need.names) for need in needs]

    def has_module(name: str) -> bool:
        try:
            return find_spec(name) is not None
        except (ImportError, ValueError):  # it lacks the package above
            return False

    def has_version(pin: str) -> bool:
        name, _, number = pin.partition("==")
        return any(each.version == number for each in distributions(name=name))

    def gpu_sizes() -> list[int]:
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        try:
            return [
                int(each) * 2**20
                for each in subprocess.check_output(query, stderr=subprocess.DEVNULL, timeout=20).split()
            ]
        except (OSError, ValueError, subprocess.SubprocessError):
            return []

    tests: dict[str, Callable] = {
        "path": os.path.exists,
        "files": lambda pattern: any(map(os.path.isfile, glob.iglob(pattern, recursive=True))),
        "program": shutil.which,
        "module": has_module,
        "version": has_version,
    }
    return lambda: ([any(map(tests[kind], names)) for kind, names in wanted], gpu_sizes())

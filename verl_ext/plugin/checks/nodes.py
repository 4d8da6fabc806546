"""Looks for what a job needs: on this machine, or on each node of the Ray cluster at ``RAY_ADDRESS``."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_ext.errors import ExtError
from verl_ext.plugin.checks.findings import Need
from verl_ext.plugin.checks.parallelism import trainer_gpus

WAIT_VARIABLE = "VERL_EXT_WAIT_SECONDS"
_PACKAGES = ("verl-ext", "verl", "TransferQueue")
_REPLY_SECONDS = 120


def missing_here(needs: Sequence[Need]) -> list[Need]:
    _, found = _inspector(needs)()
    return [need for need, is_found in zip(needs, found, strict=True) if not is_found]


def check_nodes(config: DictConfig, needs: Sequence[Need] = ()) -> str:
    """Wait for the job's GPUs to join, if asked to. Then ask each node, in the job's own runtime environment."""
    rollout = config.actor_rollout_ref.rollout
    gpus = trainer_gpus(config) + rollout.nnodes * rollout.n_gpus_per_node
    wait = _wait_seconds()
    settings: Any = OmegaConf.to_container(config.ray_kwargs.ray_init, resolve=True)
    runtime_env = {key: value for key, value in (settings.get("runtime_env") or {}).items() if value is not None}
    address = os.environ["RAY_ADDRESS"]
    try:
        ray.init(address=address, runtime_env=runtime_env, logging_level="ERROR", log_to_driver=False)
    except ConnectionError as error:
        raise ExtError(f"No Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
    except (TypeError, ValueError) as error:
        raise ExtError(f"Ray refuses RAY_ADDRESS={address} or ray_kwargs.ray_init.runtime_env: {error}") from None
    try:
        deadline = time.monotonic() + wait
        while (found := ray.cluster_resources().get("GPU", 0)) < gpus:
            if time.monotonic() >= deadline:
                raise ExtError(f"The job needs {gpus} GPUs, and Ray has {found:g}. Check trainer.nnodes.")
            time.sleep(1)
        nodes = {f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": node for node in ray.nodes() if node["Alive"]}
        replies = _ask(nodes, _inspector(needs), max(wait, _REPLY_SECONDS))
    finally:
        ray.shutdown()
    # verl places nothing on a node that offers no CPUs, as a head often does.
    found_by_node = {name: found for name, (_, found) in replies.items() if nodes[name]["Resources"].get("CPU")}
    problems = list(_missing_on_nodes(needs, found_by_node))
    try:
        summary = compare_versions({name: versions for name, (versions, _) in replies.items()})
    except ExtError as error:
        problems.insert(0, str(error))
    if problems:
        raise ExtError("\n".join(problems))
    return summary


def compare_versions(by_node: Mapping[str, Mapping[str, str]]) -> str:
    problems = [
        f"Node {node} has {name} {found[name]}, and this one has {version(name)}. Install the same on every node."
        for node, found in by_node.items()
        for name in _PACKAGES
        if found[name] != version(name)
    ]
    if problems:
        raise ExtError("\n".join(problems))
    return f"{len(by_node)}, all with verl-ext {version('verl-ext')}"


def _missing_on_nodes(needs: Sequence[Need], found_by_node: Mapping[str, Sequence[bool]]) -> Iterator[str]:
    for index, need in enumerate(needs):
        if nodes := [name for name, found in found_by_node.items() if not found[index]]:
            where = "every node" if len(nodes) == len(found_by_node) else ", ".join(nodes)
            yield f"{need.what} is missing on {where}. {need.remedy}"


def _wait_seconds() -> float:
    try:
        return float(os.environ.get(WAIT_VARIABLE, 0))
    except ValueError:
        raise ExtError(f"{WAIT_VARIABLE}={os.environ[WAIT_VARIABLE]} is not a number of seconds.") from None


def _ask(nodes: Mapping[str, Mapping[str, Any]], function: Callable, seconds: float) -> dict[str, Any]:
    task = ray.remote(function).options
    pending = {
        name: task(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
        for name, node in nodes.items()
    }
    replies = {}
    for name, reply in pending.items():
        try:
            replies[name] = ray.get(reply, timeout=seconds)
        except ray.exceptions.RayError as error:
            raise ExtError(f"Node {name} can't run a task with ray_kwargs.ray_init.runtime_env: {error}") from None
    return replies


def _inspector(needs: Sequence[Need]) -> Callable[[], tuple[dict[str, str], list[bool]]]:
    """A function that gives a machine's versions, and whether it meets each need. It is nested, and holds only plain
    values, so that a node needs no plugin to run it."""
    packages, wanted = _PACKAGES, [(need.kind, need.names) for need in needs]

    def inspect() -> tuple[dict[str, str], list[bool]]:
        import glob
        import shutil
        from importlib.metadata import distributions
        from importlib.util import find_spec

        def has_module(name: str) -> bool:
            try:
                return find_spec(name) is not None
            except (ImportError, ValueError):  # it lacks the package above
                return False

        def has_files(pattern: str) -> bool:
            return any(map(os.path.isfile, glob.iglob(pattern, recursive=True)))

        tests: dict[str, Callable] = {
            "path": os.path.exists,
            "files": has_files,
            "program": shutil.which,
            "module": has_module,
        }
        versions = {name: next((each.version for each in distributions(name=name)), "none") for name in packages}
        return versions, [any(map(tests[kind], names)) for kind, names in wanted]

    return inspect

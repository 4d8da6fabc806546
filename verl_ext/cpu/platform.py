"""A verl platform whose devices are CPU processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import psutil
import torch
import torch.distributed
from verl.plugin.platform import PlatformBase, PlatformRegistry

from verl_ext.cpu.launch import SCRATCH_VARIABLE


def _device_module() -> ModuleType:
    """``torch.cpu``, with the calls that verl expects of ``torch.cuda``."""

    def resident_bytes(*_: Any) -> int:
        return psutil.Process().memory_info().rss

    module = ModuleType("verl_ext_cpu_device")
    vars(module).update({name: getattr(torch.cpu, name) for name in torch.cpu.__all__})
    vars(module).update(
        empty_cache=lambda: None,
        get_device_name=lambda *_: "CPU",
        get_rng_state=torch.get_rng_state,
        set_rng_state=torch.set_rng_state,
        mem_get_info=lambda *_: (psutil.virtual_memory().available, psutil.virtual_memory().total),
        memory_allocated=resident_bytes,
        memory_reserved=resident_bytes,
        max_memory_allocated=resident_bytes,
        max_memory_reserved=resident_bytes,
    )
    return module


def join_process_group() -> None:
    """In a verl worker, make the default group before verl does.

    verl would ask for the back end ``cpu:gloo,cpu:gloo``, which torch rejects, and its TCP store would listen on
    every interface. The port that verl chose is unique to the worker group, so it names the file store.
    """
    if "WG_BACKEND" in os.environ and not torch.distributed.is_initialized():
        size = int(os.environ["WORLD_SIZE"])
        path = os.path.join(os.environ[SCRATCH_VARIABLE], f"group-{os.environ['MASTER_PORT']}")
        store = torch.distributed.FileStore(path, size)
        torch.distributed.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=size)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformBase):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = _device_module()

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"  # verl passes this to Tensor.to(), where an index would mean a GPU

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        join_process_group()  # verl asks for this name just before it makes the group
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_resource_name(self) -> str:
        return "GPU"  # verl counts nothing else, so the launcher gives Ray logical ones

    def ray_noset_envvars(self) -> list[str]:
        return []

    def is_ipc_supported(self) -> bool:
        return False

    @contextmanager
    def nvtx_range(self, msg: str) -> Iterator[None]:
        yield

    def _nothing_to_do(self, *args: Any, **kwargs: Any) -> None:
        pass

    set_device = synchronize = set_allocator_settings = empty_cache = _nothing_to_do
    profiler_start = profiler_stop = cudart = _nothing_to_do

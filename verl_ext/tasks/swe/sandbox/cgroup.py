"""The memory that this job may use. Ray reads only the top control group, and Slurm's limit lies further down."""

import functools
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

PROC = Path("/proc/self")


@functools.cache
def _groups(proc: Path) -> list[Path]:
    """This process's control group for memory, of either version, and then those above it."""
    paths = dict(line.split(":", 2)[1:] for line in (proc / "cgroup").read_text().splitlines())
    groups = []
    for _, _, _, root, mount, *_, kind, _, options in map(str.split, (proc / "mountinfo").read_text().splitlines()):
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options.split(",")):
            with suppress(KeyError, ValueError):  # this mount shows other groups
                own = Path(paths["" if kind == "cgroup2" else "memory"]).relative_to(root)
                groups += [Path(mount, each) for each in (own, *own.parents)]
    return groups


def memory_limit() -> tuple[int, str]:
    """The lowest limit in bytes, and a name that all who share that limit have for it."""
    limits = [(psutil.virtual_memory().total, "node")]
    for path in (group / name for group in _groups(PROC) for name in ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append((int(path.read_text()), f"group{path.stat().st_ino}"))
    # A container may hide the job's group.
    per_node, per_cpu, cpus, job = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE", "JOB_ID")
    )
    if megabytes := per_node or per_cpu * cpus:
        limits.append((megabytes << 20, f"job{job}"))
    return min(limits)


def oom_kills() -> int:
    """How many processes of our group the kernel has ended for lack of memory."""
    for path in (group / name for group in _groups(PROC) for name in ("memory.events", "memory.oom_control")):
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                return int(count[1])
    return 0

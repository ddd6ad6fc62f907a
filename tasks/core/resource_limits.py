"""The CPUs and memory that this process may use, which in a container or a SLURM job are less than the host has.

The control groups (cgroups) are parsed here because `joblib.cpu_count()` is not enough. It reads only the root group,
so it misses the nested groups that systemd and SLURM create. It also ignores SLURM's variables and knows no memory
limit.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def allotted_cpus() -> int:
    """Return how many CPUs this process may use: the fewest that its affinity mask, SLURM and its cgroups allow."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    counts += filter(None, map(_slurm_number, ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")))
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        counts += [quota // period for quota, period in _cgroup_limits("cpu", file_names)]
    return max(min(counts), 1)


def memory_limit() -> int | None:
    """Return the bytes of memory that SLURM or a cgroup allows this process, or None if neither sets a limit."""
    megabytes = _slurm_number("SLURM_MEM_PER_NODE") or _slurm_number("SLURM_MEM_PER_CPU") * allotted_cpus()
    limits = [megabytes << 20] if megabytes else []
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _cgroup_limits("memory", [name])]
    return min(limits, default=None)


def _slurm_number(name: str) -> int:
    """Return the whole number in one of SLURM's environment variables, or 0 if the variable is not set."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_limits(controller: str, file_names: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in the named limit files, for each cgroup at or above this process's that sets a limit.

    Both cgroup versions are read. Version 1 writes "no limit" as -1 and version 2 as "max", and both are skipped.
    """
    groups = {"/"}
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
        groups |= {path for _, controllers, path in lines if {"", controller} & set(controllers.split(","))}
    for group in {folder for path in map(Path, groups) for folder in (path, *path.parents)}:
        for mount in ("", controller, f"{controller},cpuacct"):
            with contextlib.suppress(OSError, ValueError):
                folder = CGROUPS / mount / group.relative_to("/")
                numbers = [int(word) for name in file_names for word in (folder / name).read_text().split()]
                if numbers and numbers[0] > 0:
                    yield numbers

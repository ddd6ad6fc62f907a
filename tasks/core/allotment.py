"""The CPUs and memory that this process may use, which in a container or a SLURM job is less than the host has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def allotted_cpus() -> int:
    """The least of what the affinity mask, SLURM and the control groups allow."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    counts += filter(None, map(_slurm_number, ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")))
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        counts += [quota // period for quota, period in _cgroup_limits("cpu", names)]
    return max(min(counts), 1)


def memory_limit() -> int | None:
    """The bytes that SLURM or a control group allows, or None if neither sets a limit."""
    megabytes = _slurm_number("SLURM_MEM_PER_NODE") or _slurm_number("SLURM_MEM_PER_CPU") * allotted_cpus()
    limits = [megabytes << 20] if megabytes else []
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _cgroup_limits("memory", [name])]
    return min(limits, default=None)


def _slurm_number(name: str) -> int:
    """A variable's value, or 0 if it is not set."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _cgroup_limits(controller: str, names: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each control group at or above this process's that sets a limit.

    Both versions of control groups are read. They spell "no limit" as -1 and as "max".
    """
    groups = {"/"}
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
        groups |= {path for _, controllers, path in lines if {"", controller} & set(controllers.split(","))}
    for group in {folder for path in map(Path, groups) for folder in (path, *path.parents)}:
        for mount in ("", controller, f"{controller},cpuacct"):
            with contextlib.suppress(OSError, ValueError):
                folder = CGROUPS / mount / group.relative_to("/")
                numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
                if numbers and numbers[0] > 0:
                    yield numbers

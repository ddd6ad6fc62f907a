"""How many CPUs this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def allotted_cpus() -> int:
    """What this process may use, which under SLURM or taskset is less than the host has."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    counts += [
        int(value)
        for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
        if (value := os.environ.get(name, "")).isdecimal()
    ]
    return max(min([*counts, *_cgroup_quotas()]), 1)


def _cgroup_quotas() -> Iterator[int]:
    """Whole CPUs allowed by this process's control group and each above it, in either version. No limit gives none."""
    groups = {"/"}
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
        groups |= {path for _, controllers, path in lines if {"", "cpu"} & set(controllers.split(","))}
    for group in {folder for path in map(Path, groups) for folder in (path, *path.parents)}:
        for mount in ("", "cpu", "cpu,cpuacct"):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with contextlib.suppress(OSError, ValueError):
                    folder = CGROUPS / mount / group.relative_to("/")
                    quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                    yield from [quota // period] if quota > 0 else []

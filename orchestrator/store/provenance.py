"""The record of who and what produced a result. It is stored in the step's manifest, and never enters its id."""

import getpass
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypedDict

CODE_ROOT = Path(__file__).resolve().parents[2]
CODE = [CODE_ROOT / name for name in ("tasks", "orchestrator", "masksweep")]
USER_VARIABLE = "MASKSWEEP_USER"  # tells a job who submitted it


class Software(TypedDict):
    """The versions of the main packages, and masksweep's git commit if it runs from a checkout."""

    versions: dict[str, str]
    commit: str | None


class Usage(TypedDict):
    """Readings of a replica's processor, memory and GPU use while it worked on a training or an evaluation."""

    times: list[float]
    """In seconds since 1970: the start, and then the end of the interval that each reading covers."""
    readings: dict[str, list[float]]


class Provenance(Software):
    """The software, hardware, time and cell that produced a stored training or evaluation."""

    device: str
    replicas: int
    threads: int
    finished: str
    cell: str
    """The cell's label, or an empty string if it was not recorded."""
    model: Mapping[str, object]
    usage: Usage
    """The readings since the cell's previous step."""


def user_name() -> str | None:
    """Return the name of the user who started or submitted the run, or None if the user has no name."""
    with suppress(KeyError, OSError):  # in a container, the user may have no name
        return os.environ.get(USER_VARIABLE) or getpass.getuser()
    return None


def version(package: str = "masksweep") -> str:
    """Return the installed version of a package, or "unknown"."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def software() -> Software:
    """Return the package versions and the git commit that this process runs with."""
    commit = None
    if (CODE_ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(CODE_ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
            commit = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    versions = {name: version(name) for name in ("masksweep", "torch", "torchvision", "timm", "numpy", "pillow", "ray")}
    return {"versions": versions | {"python": platform.python_version()}, "commit": commit}

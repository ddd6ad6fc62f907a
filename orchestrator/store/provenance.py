"""What made a result. Recorded in its manifest, never hashed."""

import getpass
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NotRequired, TypedDict

CODE_ROOT = Path(__file__).resolve().parents[2]
CODE = [CODE_ROOT / name for name in ("tasks", "orchestrator", "masksweep")]
USER_VARIABLE = "MASKSWEEP_USER"  # tells a job who submitted it


class Software(TypedDict):
    versions: dict[str, str]
    commit: str | None


class Usage(TypedDict):
    """A replica's use of its device while it worked."""

    times: list[float]
    """In seconds since 1970: the start, and the end of each stretch that a reading is of."""
    readings: dict[str, list[float]]


class Provenance(Software):
    device: str
    replicas: int
    threads: int
    finished: str
    cell: NotRequired[str]
    """Its label. Older manifests have none."""
    model: Mapping[str, object]
    usage: NotRequired[Usage]
    """Since the cell's last step. Older manifests have none."""


def user_name() -> str | None:
    with suppress(KeyError, OSError):  # in a container, the user may have no name
        return os.environ.get(USER_VARIABLE) or getpass.getuser()
    return None


def version(package: str = "masksweep") -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def software() -> Software:
    commit = None
    if (CODE_ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(CODE_ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
            commit = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    versions = {name: version(name) for name in ("masksweep", "torch", "torchvision", "timm", "numpy", "pillow", "ray")}
    return {"versions": versions | {"python": platform.python_version()}, "commit": commit}

"""What made a result. Recorded in its manifest, never hashed."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

CODE_ROOT = Path(__file__).resolve().parents[1]
CODE = [CODE_ROOT / name for name in ("tasks", "orchestrator", "masksweep.py")]


def version(package: str = "masksweep") -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"


@cache
def software() -> dict[str, Any]:
    commit = None
    if (CODE_ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(CODE_ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
            commit = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
    versions = {name: version(name) for name in ("masksweep", "torch", "torchvision", "timm", "numpy", "pillow", "ray")}
    return {"versions": versions | {"python": platform.python_version()}, "commit": commit}

"""This machine's cache folder, and downloads into it."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from tasks.core.errors import InputError


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "masksweep"
    return Path(os.environ.get("MASKSWEEP_CACHE") or default).expanduser()


def download_once(target: Path, download: Callable[[Path], object], what: str) -> Path:
    """Have `download` fill a folder that becomes `target` only when it is whole. Other processes wait their turn."""
    if target.exists():
        return target
    partial = target.with_name(target.name + ".partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(target.name + ".lock")):
            if not target.exists():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    download(partial)
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except Exception as error:
        raise InputError(
            f"could not download {what} into {target.parent}: {error}. Run the command again, "
            "set MASKSWEEP_CACHE to another folder, or point the sweep at a copy on disk."
        ) from error
    return target

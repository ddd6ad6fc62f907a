"""This machine's cache folder, for downloads and for what can be computed again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "masksweep"
    return Path(os.environ.get("MASKSWEEP_CACHE") or default).expanduser()

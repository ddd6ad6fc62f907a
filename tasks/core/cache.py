"""The location of this machine's cache, which holds downloads and anything that can be computed again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return the cache folder: `MASKSWEEP_CACHE` if it is set, or else `masksweep` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "masksweep"
    return Path(os.environ.get("MASKSWEEP_CACHE") or default).expanduser()

"""What the benchmarks share: the reference data's location, a timer, and a gauge of peak memory."""

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("MASKSWEEP_SHARED", ROOT.parent / "shared")).absolute()


def timed(work: Callable[[], object]) -> float:
    """Call `work` once, and return the seconds that it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(ratios: Sequence[float]) -> str:
    """Format ratios as their median and range, such as "2.10x (2.02-2.20)"."""
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def reset_peak_memory() -> None:
    """Reset the process's record of its peak resident memory. This does nothing outside Linux."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes() -> float:
    """Return the process's peak resident memory since the last reset, or NaN outside Linux."""
    with suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) / 1024
    return float("nan")

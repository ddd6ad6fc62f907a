"""The time at which this process last made progress, so that a watchdog can tell a slow process from a stuck one."""

import time

_last_activity = time.monotonic()


def mark_activity() -> None:
    """Record that this process has just made progress. Long loops call this once per batch."""
    global _last_activity
    _last_activity = time.monotonic()


def idle_seconds() -> float:
    """Return the number of seconds since this process last called `mark_activity`."""
    return time.monotonic() - _last_activity

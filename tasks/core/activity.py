"""When this process last finished a batch of anything, so that whoever watches it can tell slow from stuck."""

import time

_last = time.monotonic()


def mark_activity() -> None:
    global _last
    _last = time.monotonic()


def idle_seconds() -> float:
    return time.monotonic() - _last

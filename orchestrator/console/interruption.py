"""Ctrl-C, SIGTERM and a closed terminal: at once while there is nothing to save, and after saving while there is."""

import os
import signal
import sys
from contextlib import suppress
from typing import Any, Self

from orchestrator.console.terminal import Terminal


class Interruption:
    def __init__(self, terminal: Terminal) -> None:
        self.terminal, self.exit_code, self._deferred = terminal, 0, False

    def __enter__(self) -> Self:
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup means go on
        self._before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        self.install()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def install(self) -> None:
        for number in self._before:
            signal.signal(number, self._handle)

    def defer(self) -> None:
        """From here on a first signal only asks the run to stop."""
        self._deferred = True

    def requested(self) -> bool:
        return bool(self.exit_code)

    def _handle(self, number: int, frame: Any) -> None:
        again, self.exit_code = self.requested(), self.exit_code or 128 + number
        if not self._deferred:
            sys.exit(self.exit_code)
        if again and number == signal.SIGINT:
            os._exit(self.exit_code)  # Ray's processes end with this one, and the store is whole at any moment
        with suppress(OSError):
            os.write(self.terminal.err.file.fileno(), b"\nSaving and stopping. Press Ctrl-C again to stop at once.\n")

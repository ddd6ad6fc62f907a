"""Ctrl-C and SIGTERM: at once while there is nothing to save, and after saving while there is."""

import os
import signal
import sys
from typing import Any, Self

from orchestrator.terminal import Terminal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    def __init__(self, terminal: Terminal) -> None:
        self.terminal, self.exit_code, self._deferred = terminal, 0, False

    def __enter__(self) -> Self:
        self._before = {number: signal.getsignal(number) for number in _SIGNALS}
        self.install()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def install(self) -> None:
        for number in _SIGNALS:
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
        os.write(self.terminal.err.file.fileno(), b"\nSaving and stopping. Press Ctrl-C again to stop at once.\n")

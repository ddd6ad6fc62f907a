"""Ctrl-C, SIGTERM and a closed terminal: at once while there is nothing to save, and after saving while there is."""

import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, Self

from orchestrator.console.terminal import Terminal

SAVE_SECONDS = 80.0
# Whoever sends SIGTERM, such as SLURM or Kubernetes, soon follows it with SIGKILL.
SAVE_SECONDS_ON_SIGTERM, EXIT_SECONDS_ON_SIGTERM = 9.0, 13.0


class Interruption:
    """Handles the signals that end a command, for as long as it is entered as a context manager."""

    def __init__(self, terminal: Terminal) -> None:
        self.terminal, self.exit_code, self._deferred = terminal, 0, False
        self._terminated, self._ended = False, threading.Event()

    def __enter__(self) -> Self:
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup means go on
        self._before = {
            number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)
        }
        heard, told = os.pipe()
        os.set_blocking(told, False)
        self._wakeup_before = signal.set_wakeup_fd(told)
        threading.Thread(target=self._keep_deadline, args=(heard,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        os.close(signal.set_wakeup_fd(self._wakeup_before))
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        """From here on a first signal only asks the run to stop."""
        self._deferred = True

    def requested(self) -> bool:
        return bool(self.exit_code)

    def seconds_to_save(self) -> float:
        """How long the running cells may take to save their work."""
        return SAVE_SECONDS_ON_SIGTERM if self._terminated else SAVE_SECONDS

    def _handle(self, number: int, frame: Any) -> None:
        is_first = not self.requested()
        if is_first:
            self.exit_code = 128 + number
        self._terminated |= number == signal.SIGTERM
        if not is_first and number == signal.SIGINT:
            os._exit(self.exit_code)
        if is_first and not self._deferred:
            sys.exit(self.exit_code)
        if is_first:
            self._say("\nSaving and stopping. Press Ctrl-C again to stop at once.")

    def _keep_deadline(self, heard: int) -> None:
        """End the process in time after a SIGTERM, even if its main thread hangs in a library and runs no handler.

        Ray's processes end with this one, and the store is whole at any moment.
        """
        with open(heard, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] == signal.SIGTERM and not self._ended.wait(EXIT_SECONDS_ON_SIGTERM):
                    self._say("Stopped. To resume from the last checkpoint, run the same command again.")
                    os._exit(self.exit_code or 128 + signal.SIGTERM)

    def _say(self, text: str) -> None:
        """Without the terminal's lock, which the interrupted code may hold."""
        with suppress(OSError, ValueError):
            os.write(self.terminal.err.file.fileno(), f"{text}\n".encode())


def leave_signals_to_the_launcher() -> None:
    """Have this process outlive the signals that go to a whole job. The launcher ends it once the work is saved.

    The signals are caught, because the processes that this one starts would inherit a signal that is ignored or
    blocked. `faulthandler` does that, since `signal.signal` works only on the main thread.
    """
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number in numbers:
        faulthandler.register(number, nowhere, all_threads=False)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

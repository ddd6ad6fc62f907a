"""Handles Ctrl-C, SIGTERM and a closed terminal, so that a run saves its work before it exits.

A command that has nothing to save yet exits at once.
"""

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
SAVE_SECONDS_ON_SIGTERM = 9.0
EXIT_SECONDS_ON_SIGTERM = 13.0


class Interruption:
    """A context manager that handles the signals which end a command: SIGINT, SIGTERM and SIGHUP.

    A signal exits at once, until `defer` is called. After that the first signal only asks the run to save and stop,
    and a further Ctrl-C exits at once.
    """

    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal
        self.exit_code = 0
        self._deferred = False
        self._terminated = False
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a closed terminal must not stop the run
            numbers.append(signal.SIGHUP)
        self._earlier_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        self._earlier_wakeup = signal.set_wakeup_fd(write_end)
        threading.Thread(target=self._enforce_deadline, args=(read_end,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        os.close(signal.set_wakeup_fd(self._earlier_wakeup))
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        """Make the first signal ask the run to save and stop, instead of exiting at once."""
        self._deferred = True

    def requested(self) -> bool:
        """Return whether a signal has asked the run to stop."""
        return bool(self.exit_code)

    def seconds_to_save(self) -> float:
        """Return how long the running cells may take to save their work after a signal."""
        return SAVE_SECONDS_ON_SIGTERM if self._terminated else SAVE_SECONDS

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM:
            self._terminated = True
        if self.requested():
            if number == signal.SIGINT:
                os._exit(self.exit_code)
            return
        self.exit_code = 128 + number
        if not self._deferred:
            sys.exit(self.exit_code)
        self._say("\nSaving and stopping. Press Ctrl-C again to stop at once.")

    def _enforce_deadline(self, signal_pipe: int) -> None:
        """Watch for SIGTERM, and kill this process if it has not finished `EXIT_SECONDS_ON_SIGTERM` seconds later.

        Signals are read from `signal_pipe`, so this works even if the main thread hangs and runs no handler. Exiting
        abruptly is safe: Ray's processes end with this process, and every write to the store is atomic.
        """
        with open(signal_pipe, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] == signal.SIGTERM and not self._ended.wait(EXIT_SECONDS_ON_SIGTERM):
                    self._say("Stopped. To resume from the last checkpoint, run the same command again.")
                    os._exit(self.exit_code or 128 + signal.SIGTERM)

    def _say(self, text: str) -> None:
        """Print a message from a signal handler, bypassing the terminal's lock, which the interrupted code may hold."""
        with suppress(OSError, ValueError):
            os.write(self.terminal.err.file.fileno(), f"{text}\n".encode())


def leave_signals_to_the_launcher() -> None:
    """Make a worker process survive Ctrl-C and the other signals that are sent to all of a command's processes.

    The main masksweep process ends the worker once its work is saved. The signals are caught, rather than ignored or
    blocked, because the worker's children would inherit either of those. `faulthandler` catches them, because
    `signal.signal` works only on the main thread.
    """
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number in numbers:
        faulthandler.register(number, nowhere, all_threads=False)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

"""Shows the progress and time left of running work: as bars on a terminal, or as occasional lines in a log."""

import time
from dataclasses import dataclass, field
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from orchestrator.console.terminal import Terminal, clean, duration

LINE_SECONDS = 20  # the shortest time between two log lines about the same work
SWEEP_LABEL = "the whole sweep"


@dataclass
class _Bar:
    """One progress bar, with the measurements from which its time left is estimated."""

    task: TaskID
    start: tuple[float, float] | None = None
    """The time of the first progress report, and the work done by then."""
    estimate: float | None = None
    """The latest estimate of the seconds left."""
    last_printed: float = field(default_factory=time.monotonic)

    def seconds_left(self, done: float, left: float) -> float | None:
        """Estimate the seconds left from the amounts of work `done` and `left`. Return None if no speed is known.

        The estimate uses the mean speed since the first call, so that work resumed from a checkpoint does not count.
        Rich's own estimate is not used, because it starts again whenever the total amount of work changes.
        """
        now = time.monotonic()
        if self.start is None:
            self.start = (now, done)
        start_time, done_at_start = self.start
        if done <= done_at_start:
            return None
        return (now - start_time) / (done - done_at_start) * left


class ProgressBars:
    """A context manager that shows a progress bar for each running cell, and one for the whole sweep."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._bars: dict[str, _Bar] = {}
        self._sweep_bar: _Bar | None = None
        self._display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[state]}", markup=False),
            console=terminal.out,
            transient=True,
            disable=not terminal.out.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )

    def __enter__(self) -> Self:
        self._display.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def update(self, label: str, phase: str, share: float) -> None:
        """Show what the cell with this label is doing, and the share of its work that is done, from 0 to 1."""
        if label not in self._bars:
            self._bars[label] = self._add_bar(label)
        bar = self._bars[label]
        state = phase
        if share > 0:
            state += f", {share:.0%}"
            bar.estimate = bar.seconds_left(share, 1 - share)
            if bar.estimate is not None:
                state += f", about {duration(bar.estimate)} left"
        self._show(bar, label, share, state)

    def update_sweep(self, done: float, left: float, may_shrink: bool) -> None:
        """Show the whole sweep's time left, given the forward passes that this run has done and has yet to do.

        `may_shrink` means that tuning may stop some of the work early, so that the estimate is an upper bound.
        """
        if not done:
            return
        if self._sweep_bar is None:
            self._sweep_bar = self._add_bar(SWEEP_LABEL)
        seconds = self._sweep_bar.seconds_left(done, left)
        if seconds is not None:
            # Near the end, fewer cells run at once, and the sweep takes as long as the slowest of them.
            seconds = max([seconds, *(bar.estimate or 0 for bar in self._bars.values())])
            qualifier = "at most" if may_shrink else "about"
            self._show(self._sweep_bar, SWEEP_LABEL, done / (done + left), f"{qualifier} {duration(seconds)} left")

    def remove(self, label: str) -> None:
        """Remove the progress bar of the cell with this label, if it has one."""
        if label in self._bars:
            self._display.remove_task(self._bars.pop(label).task)

    def _add_bar(self, label: str) -> _Bar:
        return _Bar(self._display.add_task(clean(label), total=1, state=""))

    def _show(self, bar: _Bar, label: str, share: float, state: str) -> None:
        self._display.update(bar.task, completed=share, state=state)
        if self._display.disable and time.monotonic() - bar.last_printed > LINE_SECONDS:
            bar.last_printed = time.monotonic()
            self._terminal.say(f"  {label}: {state}")

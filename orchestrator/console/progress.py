"""Progress and time left for each running cell and for the sweep: bars on a terminal, a line now and then in a log."""

import time
from dataclasses import dataclass, field
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from orchestrator.console.terminal import Terminal, clean, duration

LINE_SECONDS = 20
SWEEP = "the whole sweep"


@dataclass
class _Row:
    task: TaskID
    first: tuple[float, float] | None = None
    """The time and the share at which work was first seen, so that resumed work does not count as speed."""
    printed: float = field(default_factory=time.monotonic)


class CellProgress:
    def __init__(self, terminal: Terminal) -> None:
        self.terminal, self.rows = terminal, dict[str, _Row]()
        self._sweep: _Row | None = None
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[state]}", markup=False),
        )
        self.bars = Progress(
            *columns,
            console=terminal.out,
            transient=True,
            disable=not terminal.out.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.bars.disable:
            self.bars.stop()

    def update(self, label: str, phase: str, share: float) -> None:
        if label not in self.rows:
            self.rows[label] = _Row(self.bars.add_task(clean(label), total=1, state=""))
        row, now, state = self.rows[label], time.monotonic(), phase
        if share > 0:
            row.first = row.first or (now, share)
            state += f", {share:.0%}"
            if share > row.first[1]:
                state += f", about {duration((now - row.first[0]) / (share - row.first[1]) * (1 - share))} left"
        self._show(row, label, share, state)

    def update_sweep(self, done: float, left: float, may_shrink: bool) -> None:
        """In passes, of which `done` counts only this run's."""
        if not done:
            return
        now = time.monotonic()
        row = self._sweep = self._sweep or _Row(self.bars.add_task(SWEEP, total=1, state=""), (now, done))
        if row.first and done > row.first[1]:
            seconds = (now - row.first[0]) / (done - row.first[1]) * left
            self._show(
                row, SWEEP, done / (done + left), f"{'at most' if may_shrink else 'about'} {duration(seconds)} left"
            )

    def _show(self, row: _Row, label: str, share: float, state: str) -> None:
        self.bars.update(row.task, completed=share, state=state)
        if self.bars.disable and time.monotonic() - row.printed > LINE_SECONDS:
            row.printed = time.monotonic()
            self.terminal.say(f"  {label}: {state}")

    def remove(self, label: str) -> None:
        if row := self.rows.pop(label, None):
            self.bars.remove_task(row.task)

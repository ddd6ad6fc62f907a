"""A replica: a process with one device, which works on one cell after another and stays connected to its team.

PyTorch is imported only once a request needs it, because the GPUs that the process sees must be chosen first.
"""

import logging
import os
import site
import socket
import sys
import sysconfig
import threading
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Protocol, TypeVar

from orchestrator.execute.messages import (
    Answer,
    Done,
    Failure,
    Heartbeat,
    ReplicaLocation,
    ReplicaSettings,
    Saved,
    StopRequested,
    TeamLost,
)
from orchestrator.plan.packed_plan import PackedCell
from orchestrator.store.outages import Patience
from orchestrator.store.steps import Store
from tasks.core.activity import idle_seconds, mark_activity
from tasks.core.errors import TeamBroken

if TYPE_CHECKING:
    import torch.distributed as dist

    from orchestrator.execute.evaluation import CellEvaluations
    from orchestrator.execute.open_cell import OpenCell, ReplicaResources

log = logging.getLogger(__name__)
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Request(Protocol[T_co]):
    """A piece of work that a trial can ask a replica to do, typed by its result. See requests.py for each one."""

    def run(self, replica: "Replica") -> T_co: ...


def _innermost_own_line(frame: FrameType) -> str:
    """Name the innermost line of a stack that is the user's code or ours. A line in a library would say little."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), "<")
    lines = [(each.f_code, number) for each, number in traceback.walk_stack(frame)]
    outside = [line for line in lines if not line[0].co_filename.startswith(libraries)]
    code, number = next(iter(outside), lines[0])
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{number})"


class _Notes(logging.Handler):
    """Collects the warnings logged during a request, such as that a speed-up was turned off, to show to the user."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.lines[record.getMessage()] = None


class Replica:
    """A worker that holds one copy of a cell's model, and carries out its trial's requests.

    Always call `answer` from the same thread, because PyTorch's settings are per thread. Any thread may call
    `heartbeat` and `stop`. The first request must be `TakeDevice`, which sets `settings`, `resources`, `rank` and
    `locations`. The Ray actor sets `listener`, the socket to which the trial's other replicas connect.
    """

    settings: ReplicaSettings
    resources: "ReplicaResources"
    rank: int
    locations: list[ReplicaLocation]
    listener: socket.socket

    def __init__(self) -> None:
        self.rendezvous: dist.Store | None = None
        """The torch.distributed store through which its team connected, if it has a team."""
        self.store: Store | None = None
        self._open: CellEvaluations | None = None
        self._busy_thread: int | None = None
        self._notes = _Notes()
        self._patience = Patience(on_wait=lambda problem: mark_activity(), in_a_hurry=self._is_stopping)

    @property
    def evaluations(self) -> "CellEvaluations":
        """The object that runs the evaluations of the cell that the replica is working on."""
        assert self._open is not None, "no cell has been begun"
        return self._open

    @property
    def cell(self) -> "OpenCell":
        return self.evaluations.cell

    def open(self, packed: PackedCell) -> None:
        """Make this the cell that later requests refer to, and free the previous cell's model.

        The first call also loads the user's code and connects to the store.
        """
        from orchestrator.execute.evaluation import CellEvaluations
        from orchestrator.execute.open_cell import OpenCell
        from orchestrator.plan.packer import unpack

        self.close()
        if self.store is None:
            self._patience.seconds = self.settings.store_wait_seconds
            self.settings.code.load()
            self.store = Store(self.settings.store, self._patience, must_exist=True)
        self._open = CellEvaluations(OpenCell(unpack(packed), self.store, self.resources))

    def close(self) -> None:
        """End work on the current cell, if there is one, and free its model."""
        if self._open is not None:
            self._open.close()
        self._open = None

    def answer(self, request: Request[T]) -> Answer[T]:
        """Carry out a request. Errors are returned as values, so an exception means that the process died."""
        mark_activity()
        self._busy_thread = threading.get_ident()
        tasks_log = logging.getLogger("tasks")
        tasks_log.addHandler(self._notes)
        try:
            return Done(request.run(self))
        except StopRequested:
            return Saved()
        except TeamBroken as error:
            return TeamLost(str(error))
        except Exception as error:
            log.exception("%s failed", type(request).__name__)
            return Failure.of(error)
        finally:
            tasks_log.removeHandler(self._notes)
            self._busy_thread = None

    def heartbeat(self) -> Heartbeat:
        """Report how the current request is going, without disturbing it."""
        thread = self._busy_thread
        frame = None if thread is None else sys._current_frames().get(thread)
        where = _innermost_own_line(frame) if frame else None
        notes = list(self._notes.lines)
        outage = self._patience.problem
        opened = self._open
        if opened is None:
            return Heartbeat(0.0, [], notes, idle_seconds(), where, outage)
        cell = opened.cell
        return Heartbeat(cell.share, list(cell.curve), cell.notes + notes, idle_seconds(), where, outage)

    def _is_stopping(self) -> bool:
        opened = self._open
        return opened is not None and opened.cell.stopping

    def stop(self) -> None:
        """Ask the current request to save its work and end, which it does after its next batch."""
        opened = self._open
        if opened is not None:
            opened.cell.stopping = True

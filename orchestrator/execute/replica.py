"""A replica: one process with one device. It outlives cells, and keeps its process group between them.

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
    Place,
    Pulse,
    ReplicaSettings,
    Saved,
    StopRequested,
    TeamLost,
)
from orchestrator.plan.packed import PackedCell
from orchestrator.store.outages import Patience
from orchestrator.store.steps import Store
from tasks.core.activity import idle_seconds, mark_activity
from tasks.core.errors import TeamBroken

if TYPE_CHECKING:
    import torch.distributed as dist

    from orchestrator.execute.cell import OpenCell, ReplicaResources
    from orchestrator.execute.evaluation import CellEvaluations

log = logging.getLogger(__name__)
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Request(Protocol[T_co]):
    """Something for a replica to do, and the type of its answer. They are in requests.py."""

    def run(self, replica: "Replica") -> T_co: ...


def _innermost_own_line(frame: FrameType) -> str:
    """A line of the user's code or of ours, since a library's would say little."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), "<")
    lines = [(each.f_code, number) for each, number in traceback.walk_stack(frame)]
    outside = [line for line in lines if not line[0].co_filename.startswith(libraries)]
    code, number = next(iter(outside), lines[0])
    return f"{code.co_name} ({os.path.basename(code.co_filename)}:{number})"


class _Notes(logging.Handler):
    """The science's warnings, such as a fast path that was dropped, are for the user and not only for Ray's log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.lines[record.getMessage()] = None


class Replica:
    """One thread calls `answer`, since PyTorch's settings are per thread. Any may call `pulse` and `stop`."""

    settings: ReplicaSettings
    resources: "ReplicaResources"
    rank: int
    places: list[Place]
    listener: socket.socket

    def __init__(self) -> None:
        self.meeting: dist.Store | None = None
        """Where its team meets, if it has one."""
        self.store: Store | None = None
        self._open: CellEvaluations | None = None
        self._busy_thread: int | None = None
        self._notes = _Notes()
        self._patience = Patience(on_wait=lambda problem: mark_activity(), in_a_hurry=self._is_stopping)

    @property
    def evaluations(self) -> "CellEvaluations":
        assert self._open is not None, "no cell has been begun"
        return self._open

    @property
    def cell(self) -> "OpenCell":
        return self.evaluations.cell

    def open(self, packed: PackedCell) -> None:
        from orchestrator.execute.cell import OpenCell
        from orchestrator.execute.evaluation import CellEvaluations
        from orchestrator.plan.packing import unpack

        self.close()
        if self.store is None:
            self._patience.seconds = self.settings.store_wait_seconds
            self.settings.code.load()
            self.store = Store(self.settings.store, self._patience, must_exist=True)
        self._open = CellEvaluations(OpenCell(unpack(packed), self.store, self.resources))

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None

    def answer(self, request: Request[T]) -> Answer[T]:
        """Errors come back as values, so that whoever asks sees an exception only if this process has died."""
        mark_activity()
        self._busy_thread = threading.get_ident()
        (science := logging.getLogger("tasks")).addHandler(self._notes)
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
            science.removeHandler(self._notes)
            self._busy_thread = None

    def pulse(self) -> Pulse:
        where, notes = None, list(self._notes.lines)
        if (thread := self._busy_thread) is not None and (frame := sys._current_frames().get(thread)):
            where = _innermost_own_line(frame)
        opened, outage = self._open, self._patience.problem
        if opened is None:
            return Pulse(0.0, [], notes, idle_seconds(), where, outage)
        cell = opened.cell
        return Pulse(cell.share, list(cell.curve), cell.notes + notes, idle_seconds(), where, outage)

    def _is_stopping(self) -> bool:
        opened = self._open
        return opened is not None and opened.cell.stopping

    def stop(self) -> None:
        if (opened := self._open) is not None:
            opened.cell.stopping = True

"""A replica: one Ray actor with one device. It outlives trials, and keeps its process group between them."""

import gc
import itertools
import logging
import os
import pickle
import site
import socket
import sys
import sysconfig
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from types import FrameType
from typing import Any

import psutil
import ray

from orchestrator.store.steps import Store
from tasks.activity import idle_seconds, mark_activity

log = logging.getLogger(__name__)
OK, FAILED, STOPPED, BROKEN = "ok", "failed", "stopped", "broken"


@dataclass(frozen=True)
class Launch:
    """What all of a run's trials and replicas have in common."""

    store: str
    base: str
    plugins: dict[str, str]
    replicas: int
    cpus: int
    gpus: float
    accelerate: bool
    checkpoint_seconds: float
    stop_file: str
    """Appears in the store when the run is to stop."""
    scratch: str | None = None
    """A folder that all replicas see, if they are known to be on this machine."""
    modules: dict[str, str] = field(default_factory=dict)
    stall_seconds: float = 120
    one_node: bool = False
    """A cell waits until one node has room for all its replicas."""


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    port: int
    gpu: str | None


@dataclass(frozen=True)
class Pulse:
    progress: dict[str, Any]
    notes: list[str]
    idle_seconds: float
    where: str | None
    """The line that its work is at, if it has any."""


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
    """Work runs on one thread of its own, because PyTorch's settings are per thread; the others answer polls."""

    def __init__(self, launch: Launch) -> None:
        gc.set_threshold(100_000)  # the imports to come make many lasting objects
        self.launch = launch
        self._thread = ThreadPoolExecutor(1)
        self._work: Any = None
        self._meeting: Any = None
        self._store: Store | None = None
        self._busy_thread: int | None = None
        self._notes = _Notes()
        logging.getLogger("tasks").addHandler(self._notes)

    def place(self, listens: bool) -> Place:
        address, port = ray.util.get_node_ip_address(), 0
        if listens:  # torch would listen on every interface unless it is handed a bound socket
            self._socket = socket.create_server(
                (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
            )
            port = self._socket.getsockname()[1]
        return Place(ray.get_runtime_context().get_node_id(), address, port, next(map(str, ray.get_gpu_ids()), None))

    def see_gpus(self, rank: int, places: list[Place]) -> None:
        """Before PyTorch is imported. NCCL connects a node's GPUs directly only if each process sees them all."""
        self._rank, self._places, self._here = rank, places, places[rank]
        self._gpus = sorted({p.gpu for p in places if p.node == self._here.node and p.gpu is not None})
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)

    def take_device(self) -> str:
        """Returns the device's name."""
        import torch

        from orchestrator.work import Seat
        from tasks.devices import best_device, device_name, take_gpu

        launch = self.launch
        torch.set_num_threads(launch.cpus)
        if self._here.gpu is not None:
            device = take_gpu(self._gpus.index(self._here.gpu), launch.gpus)
        else:  # an older Ray does not count Apple's GPU
            device = best_device(len(self._places)) if launch.accelerate else torch.device("cpu")
        self._seat = Seat(device, threads=launch.cpus, checkpoint_seconds=launch.checkpoint_seconds)
        gc.freeze()  # what the imports made is here to stay, and the collection after each cell need not visit it
        return device_name(device)

    def join(self, team_name: str) -> None:
        import torch.distributed as dist

        from tasks.training.team import Team, collective

        rank, places = self._rank, self._places
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._here.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        with collective():
            if self.launch.scratch:  # a TCPStore asks the name server about its peers, even on loopback
                self._meeting = dist.FileStore(f"{self.launch.scratch}/{team_name}", len(places))
            else:
                host, listener = places[0], self._socket.detach() if rank == 0 else None
                self._meeting = dist.TCPStore(
                    host.address, host.port, len(places), rank == 0, timedelta(minutes=5), master_listen_fd=listener
                )
        own_gpus = len({(place.node, place.gpu) for place in places}) == len(places)
        self._seat.team = Team.form(self._meeting, rank, len(places), self._seat.device, own_gpus)

    def call(self, method: str, *args: Any) -> tuple[str, Any]:
        """Run a method of this class or of `CellWork`. Errors come back as values, so Ray raises only on a death."""
        return self._thread.submit(self._watched, method, args).result()

    def _watched(self, method: str, args: tuple[Any, ...]) -> tuple[str, Any]:
        mark_activity()
        self._busy_thread = threading.get_ident()
        try:
            return self._call(method, args)
        finally:
            self._busy_thread = None

    def _call(self, method: str, args: tuple[Any, ...]) -> tuple[str, Any]:
        from orchestrator.work import Stopped, describe_failure
        from tasks.training.team import TeamBroken

        try:
            return OK, getattr(self if hasattr(self, method) else self._work, method)(*args)
        except Stopped:
            return STOPPED, None
        except TeamBroken as error:
            return BROKEN, str(error)
        except Exception as error:
            log.exception("%s failed", method)
            return FAILED, describe_failure(error)

    def begin(self, cell: bytes) -> None:
        from orchestrator.sweep.grid import make_importable
        from orchestrator.work import CellWork

        if self._work is not None:
            self._work.close()
        self._work = None
        if self._store is None:
            make_importable(self.launch.base, self.launch.plugins, self.launch.modules)
            self._store = Store(self.launch.store)
        self._work = CellWork(pickle.loads(cell), self._store, self._seat)

    def evaluate(self, ids: list[str], counter: str) -> Any:
        """Replicas take chunk numbers from one counter as they come free, since early exits make chunks unequal."""
        if self._meeting is None:
            return self._work.evaluate(ids, itertools.count().__next__)
        from tasks.training.team import collective

        def next_number() -> int:
            with collective():
                return self._meeting.add(counter, 1) - 1

        return self._work.evaluate(ids, next_number)

    def pulse(self) -> Pulse:
        work, where = self._work, None
        if (thread := self._busy_thread) is not None and (frame := sys._current_frames().get(thread)):
            where = _innermost_own_line(frame)
        notes = [*(work.notes if work else ()), *self._notes.lines]
        progress = {"share": work.share, "curve": list(work.curve)} if work else {}
        return Pulse(progress, notes, idle_seconds(), where)

    def stop(self) -> None:
        if self._work is not None:
            self._work.stopping = True

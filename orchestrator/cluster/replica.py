"""A replica: one Ray actor with one device. It outlives trials, and keeps its process group between them."""

import itertools
import logging
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray

from orchestrator.store.steps import Store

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


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    port: int
    gpu: str | None


class Replica:
    """Work runs on one thread of its own, because PyTorch's settings are per thread; the others answer polls."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._thread = ThreadPoolExecutor(1)
        self._work: Any = None
        self._meeting: Any = None

    def place(self, listens: bool) -> Place:
        address, port = ray.util.get_node_ip_address(), 0
        if listens:  # torch would listen on every interface unless it is handed a bound socket
            self._socket = socket.create_server(
                (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
            )
            port = self._socket.getsockname()[1]
        return Place(ray.get_runtime_context().get_node_id(), address, port, next(map(str, ray.get_gpu_ids()), None))

    def join(self, rank: int, places: list[Place], team_name: str) -> None:
        self._thread.submit(self._join, rank, places, team_name).result()

    def _join(self, rank: int, places: list[Place], team_name: str) -> None:
        launch, here = self.launch, places[rank]
        # NCCL connects the GPUs of one node directly only if each process can see them all.
        gpus = sorted({place.gpu for place in places if place.node == here.node and place.gpu is not None})
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        import torch
        import torch.distributed as dist

        from orchestrator.work import Seat
        from tasks.devices import best_device
        from tasks.training.team import Team

        torch.set_num_threads(launch.cpus)
        if here.gpu is not None and torch.cuda.is_available():
            torch.cuda.set_device(gpus.index(here.gpu))
        device = best_device(len(places)) if launch.accelerate else torch.device("cpu")
        nccl = device.type == "cuda" and len({(place.node, place.gpu) for place in places}) == len(places)
        if len(places) > 1:
            for interface, addresses in psutil.net_if_addrs().items():
                if any(entry.address == here.address for entry in addresses):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
            if launch.scratch:  # a TCPStore asks the name server about its peers, even on loopback
                self._meeting = dist.FileStore(f"{launch.scratch}/{team_name}", len(places))
            else:
                host, listener = places[0], self._socket.detach() if rank == 0 else None
                self._meeting = dist.TCPStore(
                    host.address, host.port, len(places), rank == 0, timedelta(minutes=5), master_listen_fd=listener
                )
            dist.init_process_group("nccl" if nccl else "gloo", store=self._meeting, rank=rank, world_size=len(places))
        team = Team(rank, len(places), through_host=device.type != "cpu" and not nccl)
        self._seat = Seat(device, team, launch.cpus, launch.checkpoint_seconds)
        self._store: Store | None = None

    def call(self, method: str, *args: Any) -> tuple[str, Any]:
        """Run one of `CellWork`'s methods. Errors come back as values, so that Ray raises only when a process dies."""
        return self._thread.submit(self._call, method, args).result()

    def _call(self, method: str, args: tuple[Any, ...]) -> tuple[str, Any]:
        from orchestrator.work import Stopped, describe_failure
        from tasks.training.team import TeamBroken

        try:
            return OK, getattr(self if method in ("begin", "evaluate") else self._work, method)(*args)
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

        self._work = None
        if self._store is None:
            make_importable(self.launch.base, self.launch.plugins)
            self._store = Store(self.launch.store)
        self._work = CellWork(pickle.loads(cell), self._store, self._seat)

    def evaluate(self, ids: list[str], counter: str) -> Any:
        """Replicas take chunk numbers from one counter as they come free, since early exits make chunks unequal."""
        if self._meeting is None:
            return self._work.evaluate(ids, itertools.count().__next__)
        from tasks.training.team import TeamBroken

        def next_number() -> int:
            try:
                return self._meeting.add(counter, 1) - 1
            except RuntimeError as error:
                raise TeamBroken(str(error)) from error

        return self._work.evaluate(ids, next_number)

    def progress(self) -> dict[str, Any]:
        work = self._work
        return {"share": work.share, "curve": list(work.curve), "notes": list(work.notes)} if work else {}

    def stop(self) -> None:
        if self._work is not None:
            self._work.stopping = True

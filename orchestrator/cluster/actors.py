"""A replica as a Ray actor, and the typed handle by which it is reached. No other module calls an actor."""

import gc
import importlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import SchedulingStrategyT

from orchestrator.cluster.session import restore_home
from orchestrator.console.interruption import leave_signals_to_the_launcher
from orchestrator.execute.messages import Answer, Place, Pulse
from orchestrator.execute.replica import Replica, Request

T = TypeVar("T")
THREADS = 4  # one waits for the work, and the others answer polls


def _let_children_be_terminated() -> None:
    """A private Ray's workers begin with SIGTERM blocked, which the processes that users' code starts would inherit."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        leave_signals_to_the_launcher()


class _Actor:
    def __init__(self, spare: bool) -> None:
        gc.set_threshold(100_000)  # the imports to come make many lasting objects
        restore_home()
        self._replica, self._adopted = Replica(), threading.Lock()
        self._thread = ThreadPoolExecutor(1, initializer=_let_children_be_terminated)
        for module in ("training", "evaluation") if spare else ():
            importlib.import_module(f"orchestrator.execute.{module}")

    def adopt(self, trial: int) -> bool:
        """A spare is the launcher's, so Ray would not end it with the trial's process, which is on this machine."""

        def end_with(process: psutil.Process) -> None:
            process.wait()
            os._exit(1)

        if free := self._adopted.acquire(blocking=False):
            threading.Thread(target=end_with, args=(psutil.Process(trial),), daemon=True).start()
        return free

    def place(self, listens: bool) -> Place:
        address, port = ray.util.get_node_ip_address(), 0
        if listens:  # torch would listen on every interface unless it is handed a bound socket
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._replica.listener = socket.create_server((address, 0), family=family)
            port = self._replica.listener.getsockname()[1]
        return Place(ray.get_runtime_context().get_node_id(), address, port, next(map(str, ray.get_gpu_ids()), None))

    def answer(self, request: Request[T]) -> Answer[T]:
        return self._thread.submit(self._replica.answer, request).result()

    def pulse(self) -> Pulse:
        return self._replica.pulse()

    def stop(self) -> None:
        self._replica.stop()


@dataclass(frozen=True)
class ReplicaHandle:
    _actor: Any

    @classmethod
    def start(cls, cpus: int, gpus: float, where: SchedulingStrategyT, spare: bool = False) -> "ReplicaHandle":
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": THREADS, "scheduling_strategy": where}
        return cls(ray.remote(_Actor).options(**options).remote(spare))

    @classmethod
    def spare(cls) -> "ReplicaHandle":
        """A CPU replica on a private Ray that imports PyTorch ahead of time. The trial reserves its CPUs."""
        return cls.start(0, 0, None, spare=True)

    def adopt(self) -> "ray.ObjectRef[bool]":
        """True for the first process that asks for a spare."""
        return self._actor.adopt.remote(os.getpid())

    def place(self, listens: bool) -> "ray.ObjectRef[Place]":
        return self._actor.place.remote(listens)

    def ask(self, request: Request[T]) -> "ray.ObjectRef[Answer[T]]":
        return self._actor.answer.remote(request)

    def pulse(self) -> "ray.ObjectRef[Pulse]":
        return self._actor.pulse.remote()

    def stop(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        ray.kill(self._actor)

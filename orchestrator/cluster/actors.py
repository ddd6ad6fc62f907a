"""The Ray actor that holds a replica, and the typed handle through which every other module calls it."""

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
from orchestrator.execute.messages import Answer, Heartbeat, ReplicaLocation
from orchestrator.execute.replica import Replica, Request

T = TypeVar("T")
THREADS = 4  # one waits for the work, and the others answer heartbeats


def _let_children_be_terminated() -> None:
    """Unblock SIGTERM in this worker, so that the processes that it starts can be terminated.

    When masksweep starts Ray itself, the workers begin with SIGTERM blocked, and their children would inherit that.
    """
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        leave_signals_to_the_launcher()


class _Actor:
    """The Ray actor that holds one replica. Its methods are described on `ReplicaHandle`."""

    def __init__(self, spare: bool) -> None:
        gc.set_threshold(100_000)  # the imports to come make many lasting objects
        restore_home()
        self._replica = Replica()
        self._adopted = threading.Lock()
        self._thread = ThreadPoolExecutor(1, initializer=_let_children_be_terminated)
        if spare:
            importlib.import_module("orchestrator.execute.training")
            importlib.import_module("orchestrator.execute.evaluation")

    def adopt(self, trial: int) -> bool:
        """Give this spare replica to the trial whose process id is `trial`. Return False if another already has it.

        A spare is started ahead of time by the main masksweep process, so Ray would not end it when the trial ends.
        This starts a thread that does so.
        """

        def end_with(process: psutil.Process) -> None:
            process.wait()
            os._exit(1)

        if not self._adopted.acquire(blocking=False):
            return False
        threading.Thread(target=end_with, args=(psutil.Process(trial),), daemon=True).start()
        return True

    def locate(self, listens: bool) -> ReplicaLocation:
        address = ray.util.get_node_ip_address()
        port = 0
        if listens:  # torch would listen on every interface unless it is handed a bound socket
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._replica.listener = socket.create_server((address, 0), family=family)
            port = self._replica.listener.getsockname()[1]
        gpu = next(map(str, ray.get_gpu_ids()), None)
        return ReplicaLocation(ray.get_runtime_context().get_node_id(), address, port, gpu)

    def answer(self, request: Request[T]) -> Answer[T]:
        return self._thread.submit(self._replica.answer, request).result()

    def heartbeat(self) -> Heartbeat:
        return self._replica.heartbeat()

    def stop(self) -> None:
        self._replica.stop()


@dataclass(frozen=True)
class ReplicaHandle:
    """A typed reference to a replica's Ray actor. Calls return at once, with a reference to the future result."""

    _actor: Any

    @classmethod
    def start(cls, cpus: int, gpus: float, where: SchedulingStrategyT, spare: bool = False) -> "ReplicaHandle":
        """Start a replica's actor with these resources, on the node or in the placement group that `where` names."""
        options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": THREADS, "scheduling_strategy": where}
        return cls(ray.remote(_Actor).options(**options).remote(spare))

    @classmethod
    def spare(cls) -> "ReplicaHandle":
        """Start a CPU replica ahead of time, so that it has imported PyTorch by the time that a trial wants it."""
        return cls.start(0, 0, None, spare=True)  # the trial that adopts it has reserved the CPUs

    def adopt(self) -> "ray.ObjectRef[bool]":
        """Ask to take this spare replica for the calling trial. Only the first trial to ask gets True."""
        return self._actor.adopt.remote(os.getpid())

    def locate(self, listens: bool) -> "ray.ObjectRef[ReplicaLocation]":
        """Ask for the replica's node, address and GPU. With `listens`, it opens a port for the other replicas."""
        return self._actor.locate.remote(listens)

    def ask(self, request: Request[T]) -> "ray.ObjectRef[Answer[T]]":
        """Send the replica a request. It carries out its requests one at a time."""
        return self._actor.answer.remote(request)

    def heartbeat(self) -> "ray.ObjectRef[Heartbeat]":
        """Ask the replica how its work is going. It answers even in the middle of a request."""
        return self._actor.heartbeat.remote()

    def stop(self) -> None:
        """Ask the replica to save its work and end its current request."""
        self._actor.stop.remote()

    def kill(self) -> None:
        """End the replica's process at once, without saving."""
        ray.kill(self._actor)

"""A trial's replicas: starting them in its placement group, asking them, watching them, and ending them."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.actors import ReplicaHandle
from orchestrator.cluster.board import RayBoard
from orchestrator.cluster.sizing import Shape
from orchestrator.cluster.watch import Watch
from orchestrator.execute.messages import Answer, Done, Failure, ReplicaSettings, Saved
from orchestrator.execute.replica import Request
from orchestrator.execute.requests import JoinTeam, TakeDevice
from orchestrator.execute.sequence import PeersLost, RequestFailed, Waiting, value_of

T = TypeVar("T")
POLL_SECONDS = 1.0
JOIN_SECONDS = 600.0
CONNECTING = (
    "NCCL_DEBUG=INFO on the nodes says more, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network, and a "
    "container needs more than 64 MB of /dev/shm. resources.replicas=1 needs no connection."
)


@dataclass(frozen=True)
class TrialSettings:
    """What all of a run's trials have in common."""

    replica: ReplicaSettings
    shape: Shape
    stall_seconds: float
    spares: list[ReplicaHandle]
    board: RayBoard


class TrialReplicas:
    """`Replicas` that are Ray actors. They are kept from cell to cell."""

    def __init__(self, settings: TrialSettings) -> None:
        self.settings = settings
        self.watch: Watch | None = None
        self._replicas: list[ReplicaHandle] = []
        self._devices: list[str] = []
        self._running: list[ray.ObjectRef[Any]] = []
        self._spares = iter(settings.spares)

    def assemble(self) -> Waiting[list[str]]:
        if not self._replicas:
            try:
                yield from self._start()
            except RequestFailed:
                self.disband()
                raise
        return self._devices

    def ask(self, request: Request[T], only_first: bool = False) -> Waiting[list[T]]:
        return self._values([replica.ask(request) for replica in self._replicas[: 1 if only_first else None]])

    def save(self, seconds: float) -> bool:
        """Ask them to stop, and return whether those that were working have saved within that time."""
        for replica in self._replicas:
            replica.stop()
        try:
            answers = ray.get(self._running, timeout=min(seconds, self.settings.stall_seconds))
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return all(isinstance(answer, Done | Saved) for answer in answers)

    def disband(self) -> None:
        for replica in self._replicas:
            replica.kill()
        self._replicas, self._running, self.watch = [], [], None

    def _wait(self, calls: "list[ray.ObjectRef[T]]", until: Callable[[T], bool] = lambda _: False) -> Waiting[list[T]]:
        """The calls' results, or as many as came until one that `until` accepts."""
        results: dict[ray.ObjectRef[T], T] = {}
        self._running = list(calls)
        while self._running:
            ready, self._running = ray.wait(self._running, timeout=POLL_SECONDS)
            if not ready:
                yield
            elif until(results.setdefault(ready[0], ray.get(ready[0]))):
                break
        return [results[call] for call in calls if call in results]

    def _values(self, calls: "list[ray.ObjectRef[Answer[T]]]") -> Waiting[list[T]]:
        answers = yield from self._wait(calls, until=lambda answer: not isinstance(answer, Done))
        if len(calls) > 1 and any(isinstance(answer, Failure) for answer in answers):
            self.disband()  # the peers of a replica that has raised would sit in a collective for hours
        return [value_of(answer) for answer in answers]

    def _adopts(self, spare: ReplicaHandle) -> Waiting[bool]:
        """No watch is kept on a spare, so one that hangs in its imports is passed over."""
        answer, deadline = spare.adopt(), time.monotonic() + self.settings.stall_seconds
        while not ray.wait([answer], timeout=POLL_SECONDS)[0]:
            if time.monotonic() > deadline:
                return False
            yield
        return ray.get(answer)

    def _replica_for(self, rank: int) -> Waiting[ReplicaHandle]:
        for spare in self._spares:
            with suppress(ray.exceptions.RayError):  # another trial has adopted it, and ended it
                if (yield from self._adopts(spare)):
                    return spare
        shape, group = self.settings.shape, ray.util.get_current_placement_group()
        assert group is not None
        return ReplicaHandle.start(shape.cpus, shape.gpus, PlacementGroupSchedulingStrategy(group, rank))

    def _start(self) -> Iterator[None]:
        settings, size = self.settings.replica, self.settings.shape.replicas
        for rank in range(size):
            self._replicas.append((yield from self._replica_for(rank)))
        ranked, over_tcp = list(enumerate(self._replicas)), size > 1 and not settings.scratch
        places = yield from self._wait([replica.place(over_tcp and rank == 0) for rank, replica in ranked])
        self.watch = Watch(self._replicas, self.settings.stall_seconds)
        devices = yield from self._values([replica.ask(TakeDevice(settings, rank, places)) for rank, replica in ranked])
        self._devices = sorted(set(devices))
        if size > 1:
            yield from self._join()

    def _join(self) -> Iterator[None]:
        """If a team cannot form though all its members are alive, another try would fail in the same way."""
        deadline = time.monotonic() + JOIN_SECONDS
        try:
            for _ in self.ask(JoinTeam(uuid.uuid4().hex)):
                if time.monotonic() > deadline:
                    raise PeersLost(f"no answer in {JOIN_SECONDS / 60:.0f} minutes")
                yield
        except PeersLost as error:
            yield from self._wait([replica.pulse() for replica in self._replicas])  # raises if one has died
            raise RequestFailed(Failure(f"its replicas could not connect: {error} ({CONNECTING})")) from error

"""Starts a trial's replicas as Ray actors in its placement group, sends them requests, and ends them."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.actors import ReplicaHandle
from orchestrator.cluster.heartbeats import HeartbeatMonitor
from orchestrator.cluster.ray_board import RayBoard
from orchestrator.cluster.trial_shape import Shape
from orchestrator.execute.messages import Answer, Done, Failure, ReplicaSettings, Saved
from orchestrator.execute.replica import Request
from orchestrator.execute.requests import JoinTeam, TakeDevice
from orchestrator.execute.step_sequence import PeersLost, RequestFailed, Waiting, value_of

T = TypeVar("T")
POLL_SECONDS = 1.0
JOIN_SECONDS = 600.0
CONNECTION_ADVICE = (
    "NCCL_DEBUG=INFO on the nodes says more, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME choose the network, and a "
    "container needs more than 64 MB of /dev/shm. resources.replicas=1 needs no connection."
)


@dataclass(frozen=True)
class TrialSettings:
    """The settings that every trial of a run is started with."""

    replica: ReplicaSettings
    shape: Shape
    stall_seconds: float
    spares: list[ReplicaHandle]
    """Replicas that the launcher has started ahead of time. Each goes to the first trial that asks for it."""
    board: RayBoard


class TrialReplicas:
    """The replicas that work together in one trial, as Ray actors. They are slow to start, so cells reuse them."""

    def __init__(self, settings: TrialSettings) -> None:
        self.settings = settings
        self.monitor: HeartbeatMonitor | None = None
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
        asked = self._replicas[:1] if only_first else self._replicas
        return self._values([replica.ask(request) for replica in asked])

    def save(self, seconds: float) -> bool:
        """Ask the replicas to stop, and return whether those that were working saved their work within `seconds`."""
        for replica in self._replicas:
            replica.stop()
        try:
            answers = ray.get(self._running, timeout=min(seconds, self.settings.stall_seconds))
        except (ray.exceptions.RayError, TimeoutError):
            return False
        return all(isinstance(answer, Done | Saved) for answer in answers)

    def disband(self) -> None:
        """End every replica at once. The next `assemble` starts new ones."""
        for replica in self._replicas:
            replica.kill()
        self._replicas = []
        self._running = []
        self.monitor = None

    def _wait(self, calls: "list[ray.ObjectRef[T]]", until: Callable[[T], bool] = lambda _: False) -> Waiting[list[T]]:
        """Wait for Ray calls and return their results in order. Return early once `until` is true of a result."""
        results: dict[ray.ObjectRef[T], T] = {}
        self._running = list(calls)
        while self._running:
            ready, self._running = ray.wait(self._running, timeout=POLL_SECONDS)
            if not ready:
                yield
                continue
            (call,) = ready
            results[call] = ray.get(call)
            if until(results[call]):
                break
        return [results[call] for call in calls if call in results]

    def _values(self, calls: "list[ray.ObjectRef[Answer[T]]]") -> Waiting[list[T]]:
        answers = yield from self._wait(calls, until=lambda answer: not isinstance(answer, Done))
        if len(calls) > 1 and any(isinstance(answer, Failure) for answer in answers):
            self.disband()  # the peers of a replica that has raised would sit in a collective for hours
        return [value_of(answer) for answer in answers]

    def _adopts(self, spare: ReplicaHandle) -> Waiting[bool]:
        """Try to take a replica that was started ahead of time. Give up if another trial has it, or if it hangs."""
        answer = spare.adopt()
        deadline = time.monotonic() + self.settings.stall_seconds
        while not ray.wait([answer], timeout=POLL_SECONDS)[0]:
            if time.monotonic() > deadline:
                return False
            yield
        return ray.get(answer)

    def _replica_for(self, rank: int) -> Waiting[ReplicaHandle]:
        for spare in self._spares:
            with suppress(ray.exceptions.RayError):  # another trial has adopted it, and ended it
                adopted = yield from self._adopts(spare)
                if adopted:
                    return spare
        shape = self.settings.shape
        group = ray.util.get_current_placement_group()
        assert group is not None
        return ReplicaHandle.start(shape.cpus, shape.gpus, PlacementGroupSchedulingStrategy(group, rank))

    def _start(self) -> Iterator[None]:
        settings = self.settings.replica
        size = self.settings.shape.replicas
        for rank in range(size):
            replica = yield from self._replica_for(rank)
            self._replicas.append(replica)
        ranked = list(enumerate(self._replicas))
        over_tcp = size > 1 and not settings.scratch
        locations = yield from self._wait([replica.locate(listens=over_tcp and rank == 0) for rank, replica in ranked])
        self.monitor = HeartbeatMonitor(self._replicas, self.settings.stall_seconds)
        calls = [replica.ask(TakeDevice(settings, rank, locations)) for rank, replica in ranked]
        devices = yield from self._values(calls)
        self._devices = sorted(set(devices))
        if size > 1:
            yield from self._join()

    def _join(self) -> Iterator[None]:
        """Connect the replicas to each other, so that they can train together.

        If they are all alive but cannot connect, raise `RequestFailed`, which fails the cell without a retry.
        """
        deadline = time.monotonic() + JOIN_SECONDS
        try:
            for _ in self.ask(JoinTeam(uuid.uuid4().hex)):
                if time.monotonic() > deadline:
                    raise PeersLost(f"no answer in {JOIN_SECONDS / 60:.0f} minutes")
                yield
        except PeersLost as error:
            yield from self._wait([replica.heartbeat() for replica in self._replicas])  # raises if one has died
            raise RequestFailed(Failure(f"its replicas could not connect: {error} ({CONNECTION_ADVICE})")) from error

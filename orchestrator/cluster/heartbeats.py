"""Lets a trial notice that one of its replicas has frozen, or that its whole team has stopped making progress."""

import time

import ray

from orchestrator.cluster.actors import ReplicaHandle
from orchestrator.console.terminal import duration
from orchestrator.execute.messages import Heartbeat

LONGEST_TICK = 10.0  # a longer gap between polls means that the trial itself was frozen, and not its replicas


class SilentReplica(Exception):
    """Raised when a replica's process still exists, but has not answered a heartbeat for too long."""


class HeartbeatMonitor:
    """Asks a trial's replicas for heartbeats, and keeps the latest from each.

    A replica may go `stall_seconds` without answering, or without finishing a batch, before that counts as a fault.
    """

    def __init__(self, replicas: list[ReplicaHandle], stall_seconds: float) -> None:
        self.latest: dict[int, Heartbeat] = {}
        """Each replica's latest heartbeat, by rank."""
        self._replicas = replicas
        self._stall_seconds = stall_seconds
        self._unanswered: dict[int, ray.ObjectRef[Heartbeat]] = {}
        self._silent_seconds: dict[int, float] = {}
        self._last_poll = time.monotonic()

    def poll(self) -> None:
        """Collect heartbeats, waiting up to a second for them. Raise `SilentReplica` if one is long overdue.

        A replica that has died is not reported here, because the request that it was working on fails.
        """
        now = time.monotonic()
        tick = min(now - self._last_poll, LONGEST_TICK)
        self._last_poll = now
        for rank, replica in enumerate(self._replicas):
            if rank in self._unanswered:
                self._silent_seconds[rank] += tick
            else:
                self._unanswered[rank] = replica.heartbeat()
                self._silent_seconds[rank] = 0
        ready, _ = ray.wait(list(self._unanswered.values()), num_returns=len(self._unanswered), timeout=1)
        for rank, call in list(self._unanswered.items()):
            if call in ready:
                del self._unanswered[rank]
                try:
                    self.latest[rank] = ray.get(call)
                except ray.exceptions.RayError:
                    self.latest.pop(rank, None)
            elif self._silent_seconds[rank] > self._stall_seconds:
                raise SilentReplica(f"replica {rank} did not answer for {duration(self._stall_seconds)}")

    def reset(self) -> None:
        """Discard the heartbeats from the previous cell, including those that are still on their way."""
        self.latest.clear()
        self._unanswered.clear()

    def notes(self) -> list[str]:
        """Return the warnings that the replicas have for the user."""
        return sorted({note for heartbeat in self.latest.values() for note in heartbeat.notes})

    def outage(self) -> str | None:
        """Return the reason why a replica is waiting for the store, or None if none is."""
        return next((heartbeat.outage for heartbeat in self.latest.values() if heartbeat.outage), None)

    def stall(self) -> str | None:
        """Say in which lines of code the replicas are stuck, or return None if any has finished a batch lately."""
        working = [heartbeat for heartbeat in self.latest.values() if heartbeat.where is not None]
        if not working or min(heartbeat.idle_seconds for heartbeat in working) < self._stall_seconds:
            return None
        lines = sorted({heartbeat.where for heartbeat in working if heartbeat.where})
        return f"no progress for over {duration(self._stall_seconds)}, in {' and '.join(lines[:3])}"

"""Watching a team from its trial: what its replicas have to say, and whether they still answer or get anywhere."""

import time
from dataclasses import dataclass, field

import ray

from orchestrator.cluster.actors import ReplicaHandle
from orchestrator.console.terminal import duration
from orchestrator.execute.messages import Pulse

LONGEST_TICK = 10.0  # a longer gap means that the watcher itself was frozen, which says nothing of the replicas


class SilentReplica(Exception):
    """A replica's process is there, but does not answer."""


@dataclass
class Watch:
    replicas: list[ReplicaHandle]
    patience: float
    pulses: dict[int, Pulse] = field(default_factory=dict)
    _asked: "dict[int, ray.ObjectRef[Pulse]]" = field(default_factory=dict)
    _silence: dict[int, float] = field(default_factory=dict)
    _polled: float = field(default_factory=time.monotonic)

    def poll(self) -> None:
        """Raises `SilentReplica`. A death is left for the calls that do the work to report."""
        tick, self._polled = min(time.monotonic() - self._polled, LONGEST_TICK), time.monotonic()
        for rank, replica in enumerate(self.replicas):
            if rank not in self._asked:
                self._asked[rank], self._silence[rank] = replica.pulse(), -tick
        ready, _ = ray.wait(list(self._asked.values()), num_returns=len(self._asked), timeout=1)
        for rank, call in list(self._asked.items()):
            self._silence[rank] += tick
            if call in ready:
                del self._asked[rank]
                try:
                    self.pulses[rank] = ray.get(call)
                except ray.exceptions.RayError:
                    self.pulses.pop(rank, None)
            elif self._silence[rank] > self.patience:
                raise SilentReplica(f"replica {rank} did not answer for {duration(self.patience)}")

    def forget(self) -> None:
        """What they have said, or are about to say, is of the last cell."""
        self.pulses.clear()
        self._asked.clear()

    def notes(self) -> list[str]:
        return sorted({note for pulse in self.pulses.values() for note in pulse.notes})

    def outage(self) -> str | None:
        """Why a replica is waiting for the store, if one is."""
        return next((pulse.outage for pulse in self.pulses.values() if pulse.outage), None)

    def stall(self) -> str | None:
        """Where the team is stuck, if none of its working members has finished a batch for too long."""
        working = [pulse for pulse in self.pulses.values() if pulse.where is not None]
        if not working or min(pulse.idle_seconds for pulse in working) < self.patience:
            return None
        places = sorted({pulse.where or "" for pulse in working})
        return f"no progress for over {duration(self.patience)}, in {' and '.join(places[:3])}"

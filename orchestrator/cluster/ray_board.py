"""A run's chunk board, kept in Ray's key-value store, which outlives any worker and needs no process of its own."""

import uuid
from dataclasses import dataclass, field

from ray.experimental import internal_kv

_NAMESPACE = "masksweep"


@dataclass(frozen=True)
class RayBoard:
    """A cluster-wide record of which chunks of evaluation images the replicas have taken, in Ray's key-value store.

    It also carries the main process's request that all trials stop.
    """

    contested: bool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def take(self, assignment: int, chunk: int) -> bool:
        key = f"{self.name}/{assignment}/{chunk}"
        return not internal_kv._internal_kv_put(key, b"taken", overwrite=False, namespace=_NAMESPACE)

    def is_taken(self, assignment: int, chunk: int) -> bool:
        return internal_kv._internal_kv_exists(f"{self.name}/{assignment}/{chunk}", namespace=_NAMESPACE)

    def request_stop(self, seconds_to_save: float) -> None:
        """Tell every trial to save and stop. The request goes through Ray, as the store may be unreachable."""
        internal_kv._internal_kv_put(f"{self.name}/stop", str(seconds_to_save), namespace=_NAMESPACE)

    def seconds_to_save(self) -> float | None:
        """Return how long a trial has to save its work, or None if no stop has been requested."""
        seconds = internal_kv._internal_kv_get(f"{self.name}/stop", namespace=_NAMESPACE)
        return None if seconds is None else float(seconds)

    def clear(self) -> None:
        """Delete this run's entries from Ray's key-value store, where they would otherwise stay after the run."""
        internal_kv._internal_kv_del(f"{self.name}/", del_by_prefix=True, namespace=_NAMESPACE)

"""A run's chunk board, kept in Ray's key-value store, which outlives any worker and needs no process of its own."""

import uuid
from dataclasses import dataclass, field

from ray.experimental import internal_kv

_NAMESPACE = "masksweep"


@dataclass(frozen=True)
class RayBoard:
    """Records for a whole cluster which chunks have been taken, and carries the launcher's request to stop."""

    contested: bool
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def take(self, assignment: int, chunk: int) -> bool:
        key = f"{self.name}/{assignment}/{chunk}"
        return not internal_kv._internal_kv_put(key, b"taken", overwrite=False, namespace=_NAMESPACE)

    def is_taken(self, assignment: int, chunk: int) -> bool:
        return internal_kv._internal_kv_exists(f"{self.name}/{assignment}/{chunk}", namespace=_NAMESPACE)

    def request_stop(self, seconds_to_save: float) -> None:
        """Tell every trial to save and stop. This does not go through the store, which may be away."""
        internal_kv._internal_kv_put(f"{self.name}/stop", str(seconds_to_save), namespace=_NAMESPACE)

    def seconds_to_save(self) -> float | None:
        """Return how long a trial has to save its work, or None if no stop has been requested."""
        seconds = internal_kv._internal_kv_get(f"{self.name}/stop", namespace=_NAMESPACE)
        return None if seconds is None else float(seconds)

    def clear(self) -> None:
        """Delete the board's keys, which would otherwise stay on a cluster after the run."""
        internal_kv._internal_kv_del(f"{self.name}/", del_by_prefix=True, namespace=_NAMESPACE)

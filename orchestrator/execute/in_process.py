"""One replica in the caller's own process and thread, for tests and benchmarks that are not about Ray."""

from typing import TypeVar

import torch

from orchestrator.execute.cell import ReplicaResources
from orchestrator.execute.messages import ReplicaSettings
from orchestrator.execute.replica import Replica, Request
from orchestrator.execute.sequence import Waiting, value_of
from tasks.core.devices import device_name

T = TypeVar("T")


class InProcess:
    """`Replicas` that never have to be waited for."""

    def __init__(self, settings: ReplicaSettings, device: torch.device) -> None:
        self.replica = Replica()
        self.replica.settings, self.replica.resources = settings, ReplicaResources(device, threads=settings.cpus)

    def assemble(self) -> Waiting[list[str]]:
        yield
        return [device_name(self.replica.resources.device)]

    def ask(self, request: Request[T], only_first: bool = False) -> Waiting[list[T]]:
        yield
        return [value_of(self.replica.answer(request))]

"""Runs trials in the caller's own process and thread, for tests and benchmarks that are not about Ray."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

import torch

from orchestrator.execute.chunk_board import ChunkBoard, LocalBoard
from orchestrator.execute.executor import Demand, WorkSource
from orchestrator.execute.messages import Assignment, ReplicaSettings
from orchestrator.execute.open_cell import ReplicaResources
from orchestrator.execute.replica import Replica, Request
from orchestrator.execute.step_sequence import StepSequence, Waiting, value_of
from orchestrator.plan.packed_plan import MakePlan, PackedPlan
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import Resources
from tasks.core.devices import device_name
from tasks.core.errors import InputError

T = TypeVar("T")


class InProcessReplicas:
    """Stands in for a trial's Ray actors with one replica in this process, which runs each request directly."""

    def __init__(self, settings: ReplicaSettings, device: torch.device) -> None:
        self.replica = Replica()
        self.replica.settings = settings
        self.replica.resources = ReplicaResources(device, threads=settings.cpus)

    def assemble(self) -> Waiting[list[str]]:
        yield
        return [device_name(self.replica.resources.device)]

    def ask(self, request: Request[T], only_first: bool = False) -> Waiting[list[T]]:
        yield
        return [value_of(self.replica.answer(request))]


class InProcessExecutor:
    """Runs a sweep's trials one after another in this process, with the same training and evaluation code as Ray.

    It stops only between cells, and nothing restarts a trial. Pass it to `run_sweep` as `make_executor`.
    """

    def __init__(self, store: Store, device: torch.device | str = "cpu", board: ChunkBoard | None = None) -> None:
        self._store = store
        self._device = torch.device(device)
        self._board = board or LocalBoard()
        self._replicas: InProcessReplicas | None = None

    def warm_up(self, resources: Resources) -> None:
        pass

    def remote_planner(self, document: Document) -> MakePlan:
        raise InputError("the sweep's data or weights are not on this machine. masksweep plan names them.")

    def prepare(self, plan: PackedPlan, demand: Demand, probe: str) -> None:
        # Planning has loaded the plug-ins in this process. Loading them again would replace the classes that it holds.
        code = replace(plan.code, plugins={})
        wait_seconds = plan.resources.store_wait_seconds
        settings = ReplicaSettings(self._store.files.location, code=code, store_wait_seconds=wait_seconds)
        self._replicas = InProcessReplicas(settings, self._device)

    def run(self, source: WorkSource, should_stop: Callable[[], bool]) -> None:
        while not source.is_over() and not should_stop():
            assignment = source.take(slot_is_free=True)
            if assignment is None:
                return
            self._run_trial(assignment, source)
            source.finished(assignment.number, None)

    def close(self) -> None:
        if self._replicas is not None:
            self._replicas.replica.close()

    def _run_trial(self, assignment: Assignment, source: WorkSource) -> None:
        assert self._replicas is not None, "prepare comes before run"
        sequence = StepSequence(assignment, self._store, self._replicas, self._board)
        with closing(sequence.run()) as pauses:
            for _ in pauses:
                if not source.report(assignment.number, sequence.progress):
                    return
        sequence.progress.curve = self._replicas.replica.heartbeat().curve
        source.report(assignment.number, sequence.progress)

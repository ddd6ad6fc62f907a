"""The executor that runs a sweep's trials on Ray.

Ray reads its settings when it is imported. The modules that use it are therefore imported inside the methods here, once
the session has set those settings.
"""

import importlib
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.session import ray_session
from orchestrator.cluster.trial_shape import CPU_REPLICAS_PER_NODE, Shape, choose_shape, replicas_at_once
from orchestrator.console.interruption import Interruption
from orchestrator.execute.executor import Demand, WorkSource
from orchestrator.execute.messages import ReplicaSettings
from orchestrator.plan.packed_plan import MakePlan, PackedPlan
from orchestrator.store import layout
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.cluster.actors import ReplicaHandle

QUEUED_TRIALS = 200  # the most that may queue on a cluster, which an autoscaler then grows
RECOUNT_SECONDS = 2.0  # between counts of a cluster's nodes


class RayExecutor:
    """Runs trials through Ray Tune, on the cluster at `address` or, if that is None, on a local Ray of its own.

    Ray is started only when it is first needed, so a run with nothing to do starts none. It ends with `close`.
    """

    def __init__(self, address: str | None, sweep_name: str, interruption: Interruption, store: Store) -> None:
        self._address = address
        self._is_private = address is None
        self._interruption = interruption
        self._terminal = interruption.terminal
        self._store = store
        self._log = store.files.local_folder() / layout.ray_log(sweep_name)
        self._session = ExitStack()
        self._scratch: Path | None = None
        self._start_error: InputError | None = None
        self._spares: list[ReplicaHandle] = []
        self._slots = 0
        self._slots_counted_at = -math.inf

    def warm_up(self, resources: Resources) -> None:
        """Unless joining a cluster, start Ray and some replicas ahead of time. Nothing is written to the store."""
        if not self._is_private:
            return
        self._start()
        if self._scratch is None:
            return
        from orchestrator.cluster.nodes import alive_nodes

        nodes = alive_nodes()
        cores = max(int(nodes[0].cpus), 1)
        shape = choose_shape(resources, nodes, Demand(cells=cores))
        idle_cores = max(cores - 1, 1)  # one is planning
        at_once = replicas_at_once(shape, resources, nodes, cells=cores)
        self._keep_spares(shape, min(at_once, idle_cores, CPU_REPLICAS_PER_NODE))
        importlib.import_module("orchestrator.cluster.tune_adapter")

    def remote_planner(self, document: Document) -> MakePlan:
        self._require_session()
        from orchestrator.cluster.remote_planner import RemotePlanner

        return RemotePlanner(document, self._store.files.location).plan

    def prepare(self, plan: PackedPlan, demand: Demand, probe: str) -> None:
        scratch = self._require_session()
        files = self._store.files
        self._log_start = files.outlast(self._open_log)
        from orchestrator.cluster.nodes import alive_nodes, check_visibility, settle_shape

        resources = self._resources = plan.resources
        shape = self._shape = settle_shape(plan, demand, self._is_private, self._terminal.say)
        if self._is_private:
            self._keep_spares(shape, replicas_at_once(shape, resources, alive_nodes(), demand.cells))
        else:
            files.outlast(lambda: check_visibility(plan.local_paths, shape, files.location, probe))
        self._terminal.say(f"Each cell gets {shape}. Ray's log: {self._log}")
        self._replica_settings = ReplicaSettings(
            store=files.location,
            cpus=shape.cpus,
            gpus=shape.gpus,
            accelerate=resources.gpus_per_replica != 0,
            scratch=str(scratch) if self._is_private else None,
            code=plan.code,
            checkpoint_seconds=resources.checkpoint_seconds,
            store_wait_seconds=resources.store_wait_seconds,
        )
        importlib.import_module("orchestrator.cluster.tune_adapter")  # before MLflow's thread imports the same modules

    def run(self, source: WorkSource, should_stop: Callable[[], bool]) -> None:
        from orchestrator.cluster.failure_messages import nccl_complaint
        from orchestrator.cluster.ray_board import RayBoard
        from orchestrator.cluster.trial_replicas import TrialSettings
        from orchestrator.cluster.tune_adapter import TuneRun

        most_trials = self._count_slots()
        if not self._is_private:
            most_trials += QUEUED_TRIALS
        if self._resources.max_concurrent:
            most_trials = min(most_trials, self._resources.max_concurrent)
        if should_stop():
            return
        board = RayBoard(contested=most_trials * self._shape.replicas > 1)
        stall_seconds = self._resources.stall_seconds
        TuneRun(
            settings=TrialSettings(self._replica_settings, self._shape, stall_seconds, self._spares, board),
            source=source,
            count_slots=self._count_slots,
            most_trials=most_trials,
            should_stop=should_stop,
            seconds_to_save=self._interruption.seconds_to_save,
            nccl_complaint=partial(nccl_complaint, self._log, self._log_start),
        ).run(self._require_session())
        board.clear()

    def close(self) -> None:
        self._session.close()

    def _start(self) -> None:
        """Start or join Ray. If that gives an `InputError`, keep it for `_require_session` to raise later.

        The error may never matter, because planning can still fail or find nothing to run.
        """
        self._send_held_output_to = self._session.enter_context(self._terminal.hide_other_output())
        try:
            self._scratch = self._session.enter_context(ray_session(self._address))
        except InputError as error:
            self._start_error = error

    def _require_session(self) -> Path:
        """Return the Ray session's scratch folder, starting Ray if need be. Raise the error if Ray could not start."""
        if self._scratch is None and self._start_error is None:
            self._start()
        if self._start_error is not None:
            self._send_held_output_to(self._log)
            raise self._start_error
        assert self._scratch is not None
        return self._scratch

    def _keep_spares(self, shape: Shape, count: int) -> None:
        """Start or end spare replicas, which import PyTorch before any trial needs them, until there are `count`.

        A GPU run has none, because the GPUs that a replica may see must be chosen before it imports PyTorch.
        """
        from orchestrator.cluster.actors import ReplicaHandle

        if shape.gpus:
            count = 0
        while len(self._spares) > count:
            self._spares.pop().kill()
        while len(self._spares) < count:
            self._spares.append(ReplicaHandle.spare())

    def _open_log(self) -> int:
        """Send Ray's output to the log file from now on, and return the offset at which this run's part begins."""
        self._send_held_output_to(self._log)
        return self._log.stat().st_size

    def _count_slots(self) -> int:
        """Return how many trials can run at once, which changes as a cluster gains and loses nodes."""
        from orchestrator.cluster.nodes import alive_nodes

        if time.monotonic() - self._slots_counted_at > RECOUNT_SECONDS:
            self._slots_counted_at = time.monotonic()
            self._slots = self._shape.slots(alive_nodes())
        return self._slots

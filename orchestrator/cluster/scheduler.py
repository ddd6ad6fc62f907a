"""Ray for one run: started as early as it is wanted, or not at all, and ended with the run.

Ray reads its settings on import, so the modules that use it are imported only once the session has been entered.
"""

import importlib
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from orchestrator.cluster.session import ray_session
from orchestrator.cluster.sizing import CPU_REPLICAS_A_NODE, Demand, Shape, choose_shape, replicas_at_once
from orchestrator.console.interruption import Interruption
from orchestrator.execute.messages import ReplicaSettings, WorkSource
from orchestrator.plan.packed import PackedPlan
from orchestrator.store.claims import Claim
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError

if TYPE_CHECKING:
    from orchestrator.cluster.actors import ReplicaHandle

QUEUED_TRIALS = 200  # on a cluster, which may grow
RECOUNT_SECONDS = 2.0


class RayScheduler:
    def __init__(self, address: str | None, store: Store, log: Path, interruption: Interruption) -> None:
        self.address, self.store, self.log, self.interruption = address, store, log, interruption
        self.terminal, self._session = interruption.terminal, ExitStack()
        self._started: Path | InputError | None = None
        self._spares: list[ReplicaHandle] = []
        self._counted = -math.inf, 0

    def close(self) -> None:
        self._session.close()

    def _start(self) -> None:
        self._keep_log = self._session.enter_context(self.terminal.others_held())
        try:
            self._started = self._session.enter_context(ray_session(self.address))
        except InputError as error:  # the sweep's own errors come first, and it may turn out to need no Ray
            self._started = error

    def _scratch(self) -> Path:
        """Of the session, which is started now if it has not been."""
        if self._started is None:
            self._start()
        if isinstance(self._started, Path):
            return self._started
        self._keep_log(self.log)
        raise cast(InputError, self._started)

    def start_early(self, wanted: Resources) -> None:
        """While another process plans the sweep. Nothing is written outside the session's scratch folder."""
        if self.address is not None:
            return
        self._start()
        if isinstance(self._started, Path):
            from orchestrator.cluster.checks import alive_nodes

            (node,) = nodes = alive_nodes()
            shape = choose_shape(wanted, nodes, Demand(cells := max(int(node.cpus), 1)))
            idle_cores = max(cells - 1, 1)  # one plans
            self._keep_spares(
                shape, min(replicas_at_once(shape, wanted, nodes, cells), idle_cores, CPU_REPLICAS_A_NODE)
            )
            importlib.import_module("orchestrator.cluster.tune_run")

    def _keep_spares(self, shape: Shape, count: int) -> None:
        """None for GPUs: which ones a replica may see must be settled before it imports PyTorch."""
        from orchestrator.cluster.actors import ReplicaHandle

        count = 0 if shape.gpus else count
        while len(self._spares) > count:
            self._spares.pop().kill()
        self._spares += [ReplicaHandle.spare() for _ in range(count - len(self._spares))]

    def planner_on_a_worker(self, document: Document) -> Callable[[], PackedPlan]:
        self._scratch()
        from orchestrator.cluster.checks import WorkerPlanner

        return WorkerPlanner(document, self.store.files.location)

    def get_ready(self, plan: PackedPlan, demand: Demand, proof: str) -> None:
        """Size the trials, and check the nodes. `proof` is a file that this launcher has just written to the store."""
        scratch, private = self._scratch(), self.address is None
        self._log_start = self.store.files.outlast(self._open_log)
        from orchestrator.cluster import checks

        self._shape = shape = checks.settle_shape(plan, demand, private, self.terminal.say)
        if private:
            self._keep_spares(shape, replicas_at_once(shape, plan.resources, checks.alive_nodes(), demand.cells))
        else:
            files = self.store.files
            files.outlast(lambda: checks.check_visibility(plan.local_paths, shape, files.location, proof))
        self.terminal.say(f"Each cell gets {shape}. Ray's log: {self.log}")
        self._replica = ReplicaSettings(
            self.store.files.location,
            shape.cpus,
            shape.gpus,
            accelerate=plan.resources.gpus_per_replica != 0,
            scratch=str(scratch) if private else None,
            code=plan.code,
            checkpoint_seconds=plan.resources.checkpoint_seconds,
            store_wait_seconds=plan.resources.store_wait_seconds,
        )
        importlib.import_module("orchestrator.cluster.tune_run")  # before any other thread imports what it does

    def _open_log(self) -> int:
        """Send Ray's output to the log from now on, and return where this run's part of it begins."""
        self._keep_log(self.log)
        return self.log.stat().st_size

    def _places(self) -> int:
        from orchestrator.cluster.checks import alive_nodes

        if time.monotonic() - self._counted[0] > RECOUNT_SECONDS:
            self._counted = time.monotonic(), self._shape.places(alive_nodes())
        return self._counted[1]

    def run(self, wanted: Resources, source: WorkSource, claim: Claim) -> None:
        """Until all is done or given up, or the run is interrupted, or it loses its claim or its store."""
        from orchestrator.cluster.board import RayBoard
        from orchestrator.cluster.giving_up import nccl_complaint
        from orchestrator.cluster.trial_replicas import TrialSettings
        from orchestrator.cluster.tune_run import Room, run_trials

        def stopping() -> bool:
            return self.interruption.requested() or claim.lapsed or self.store.files.patience.gave_up is not None

        most = self._places() + (0 if self.address is None else QUEUED_TRIALS)
        room = Room(self._places, min(most, wanted.max_concurrent or most))
        board = RayBoard(contested=room.most * self._shape.replicas > 1)
        settings = TrialSettings(self._replica, self._shape, wanted.stall_seconds, self._spares, board)
        if not stopping():
            from_nccl = partial(nccl_complaint, self.log, self._log_start)
            run_trials(settings, source, room, self._scratch(), from_nccl, stopping, self.interruption.seconds_to_save)
            board.clear()

"""Plans a sweep on one of a cluster's workers, for a launcher that cannot see the data, as on many head nodes."""

from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.nodes import alive_nodes
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.store.outages import Patience
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import resources_of
from tasks.core.errors import InputError, MasksweepError

if TYPE_CHECKING:
    from orchestrator.planner import SweepPlanner


class RemotePlanner:
    """Plans a sweep in a Ray actor on the cluster's largest node."""

    def __init__(self, document: Document, store: str) -> None:
        self._document = document
        self._store = store
        self._node = max(alive_nodes(), key=lambda node: (node.gpus, node.cpus))
        self._actor: Any = None

    def plan(self) -> PackedPlan:
        """Return the sweep's current plan. An error in planning is raised as an `InputError` that names the node."""
        if self._actor is None:
            placement = NodeAffinitySchedulingStrategy(self._node.id, soft=False)
            actor_class = ray.remote(_PlannerActor).options(num_cpus=0, scheduling_strategy=placement)
            self._actor = actor_class.remote(self._document, self._store)
        try:
            answer = ray.get(self._actor.plan.remote())
        except ray.exceptions.RayError as error:
            answer = f"planning failed ({str(error).strip().splitlines()[-1]}). Run the same command again."
        if isinstance(answer, str):
            raise InputError(f"on node {self._node.name}: {answer}")
        if not answer.sweep.studies:
            self._actor = None  # the plan will not change, and dropping the handle ends the actor
        return answer


class _PlannerActor:
    """The Ray actor that does the planning, and returns the plan or the text of an error."""

    def __init__(self, document: Document, store: str) -> None:
        self._document = document
        self._store = store
        self._planner: SweepPlanner | None = None

    def plan(self) -> PackedPlan | str:
        from orchestrator.planner import SweepPlanner  # this imports PyTorch

        try:
            if self._planner is None:
                patience = Patience(resources_of(self._document).store_wait_seconds)
                self._planner = SweepPlanner(self._document, Store(self._store, patience), lambda message: None)
            return self._planner.plan()
        except MasksweepError as error:
            return str(error)

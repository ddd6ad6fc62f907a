"""What is checked on a cluster before any work: that trials can fit, and that workers see the store and the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.autoscaling import possible_growth, shape_on_cluster
from orchestrator.cluster.sizing import Demand, Node, Shape, choose_shape, refuse_shape
from orchestrator.plan.packed import PackedPlan
from orchestrator.store.outages import Patience
from orchestrator.store.reach import what_is_unseen
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.resources import resources_of
from tasks.core.errors import InputError, MasksweepError

T = TypeVar("T")
CHECK_SECONDS = 120  # a healthy node answers in a few; this leaves time to unpack our code


def alive_nodes() -> list[Node]:
    return [
        Node(
            f"{n['NodeManagerHostname']} [{n['NodeID'][:8]}]",
            n["Resources"].get("CPU", 0),
            n["Resources"].get("GPU", 0),
            n["NodeID"],
        )
        for n in ray.nodes()
        if n["Alive"]
    ]


def settle_shape(plan: PackedPlan, demand: Demand, private: bool, say: Callable[[str], None]) -> Shape:
    wanted, nodes = plan.resources, alive_nodes()
    if private:
        apple = plan.has_mps and wanted.gpus_per_replica != 0
        if not (shape := choose_shape(wanted, nodes, demand, single_device=apple)).fits(nodes):
            raise refuse_shape(shape, nodes, apple)
    elif not (shape := shape_on_cluster(wanted, nodes, possible_growth(), demand)).fits(nodes):
        say(f"Waiting for the cluster to grow: a cell needs {shape}.")
    return shape


def on_node(node: Node, function: Callable[[], T]) -> "ray.ObjectRef[T]":
    placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return ray.remote(lambda: function()).options(num_cpus=0, scheduling_strategy=placement).remote()


def check_visibility(paths: list[str], shape: Shape, store: str, proof: str) -> None:
    """`proof` is a file that this launcher has just written to the store."""
    asked = [
        (node, on_node(node, partial(what_is_unseen, store, proof, paths)))
        for node in alive_nodes()
        if shape.room_on(node)
    ]
    for node, answer in asked:
        try:
            problem = ray.get(answer, timeout=CHECK_SECONDS)
        except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError, ray.exceptions.WorkerCrashedError):
            continue  # a node that has just gone will run nothing
        except (ray.exceptions.RayError, TimeoutError) as error:
            problem = f"cannot run masksweep ({str(error).strip().splitlines()[-1]}). Install its dependencies there"
        if problem:
            raise InputError(f"node {node.name} {problem}.")


class _PlanningActor:
    def __init__(self, document: Document, store: str) -> None:
        self._document, self._store = document, store
        self._packer: Any = None

    def packed(self) -> PackedPlan | str:
        from orchestrator.plan.packing import Packer

        try:
            if self._packer is None:
                patience = Patience(resources_of(self._document).store_wait_seconds)
                self._packer = Packer(self._document, Store(self._store, patience), lambda message: None, False)
            return self._packer.packed()
        except MasksweepError as error:
            return str(error)


class WorkerPlanner:
    """For a launcher, such as a head node, that does not see the data itself. Each call gives the plan as it is now."""

    def __init__(self, document: Document, store: str) -> None:
        self._node = max(alive_nodes(), key=lambda node: (node.gpus, node.cpus))
        placement = NodeAffinitySchedulingStrategy(self._node.id, soft=False)
        actor = ray.remote(_PlanningActor).options(num_cpus=0, scheduling_strategy=placement)
        self._start = partial(actor.remote, document, store)
        self._actor: Any = None

    def __call__(self) -> PackedPlan:
        self._actor = self._actor or self._start()
        try:
            answer = ray.get(self._actor.packed.remote())
        except ray.exceptions.RayError as error:
            answer = f"planning failed ({str(error).strip().splitlines()[-1]}). Run the same command again."
        if isinstance(answer, str):
            raise InputError(f"on node {self._node.name}: {answer}")
        if not answer.sweep.searches:
            self._actor = None  # which ends it
        return answer

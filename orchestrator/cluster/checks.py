"""What is checked on a cluster before any work: that trials can fit, and that workers see the store and the data."""

import os
import pickle
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.autoscaling import possible_growth, shape_on_cluster
from orchestrator.cluster.sizing import Node, Shape, choose_shape, refuse_shape
from orchestrator.store.files import Files, StoreError
from orchestrator.sweep.document import Document
from tasks.errors import InputError

if TYPE_CHECKING:
    from orchestrator.planning import Plan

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


def settle_shape(plan: "Plan", cells: int, batch: int | None, private: bool, say: Callable[[str], None]) -> Shape:
    import torch

    wanted = plan.grid.resources
    apple = private and wanted.gpus_per_replica != 0 and torch.backends.mps.is_available()
    nodes = alive_nodes()
    if private:
        if not (shape := choose_shape(wanted, nodes, cells, batch, single_device=apple)).fits(nodes):
            raise refuse_shape(shape, nodes, apple)
    elif not (shape := shape_on_cluster(wanted, nodes, possible_growth(), cells, batch)).fits(nodes):
        say(f"Waiting for the cluster to grow: a cell needs {shape}.")
    return shape


def on_node(node: Node, function: Callable[..., Any], *args: Any) -> Any:
    placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=placement).remote(*args)


def what_is_unseen(store: str, proof: str, paths: list[str]) -> str | None:
    try:
        files = Files(store)
        if files.read(proof) is None:
            return f"does not see the store {files}. Put it on a file system that all nodes share, or at s3:// or gs://"
        files.write(probe := f"claims/{uuid.uuid4().hex}.tmp", b"")
        files.delete(probe)
    except StoreError as error:
        return f"cannot use the store: {error}".rstrip(".")
    unseen = next((path for path in paths if not os.access(path, os.R_OK)), None)
    return unseen and f"cannot read {unseen}. Mount or copy it to the same path on every node"


def check_visibility(plan: "Plan", shape: Shape, store: str, proof: str) -> None:
    """`proof` is a file that this launcher has just written to the store."""
    paths = sorted({path for cell in plan.cells if cell.subject for path in cell.subject.local_paths()})
    asked = [
        (node, on_node(node, what_is_unseen, store, proof, paths)) for node in alive_nodes() if shape.room_on(node)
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


def _plan_here(document: Document) -> bytes | str:
    from orchestrator.planning import make_plan
    from orchestrator.sweep.grid import expand

    try:
        plan = make_plan(expand(document), download=True)
    except InputError as error:
        return str(error)
    return str(plan.missing[0]) if plan.missing else pickle.dumps(plan)


def plan_on_a_worker(document: Document) -> "Plan":
    """For a launcher, such as a head node, that does not see the data itself."""
    node = max(alive_nodes(), key=lambda node: (node.gpus, node.cpus))
    answer = ray.get(on_node(node, _plan_here, document))
    if isinstance(answer, str):
        raise InputError(f"on node {node.name}: {answer}")
    return pickle.loads(answer)

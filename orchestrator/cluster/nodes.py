"""Lists a cluster's nodes, and checks before any work that trials fit on them and can see the store and the data."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.autoscaler import possible_growth, shape_on_cluster
from orchestrator.cluster.trial_shape import Node, Shape, choose_shape, refuse_shape
from orchestrator.execute.executor import Demand
from orchestrator.plan.packed_plan import PackedPlan
from orchestrator.store.reachability import describe_unreachable
from tasks.core.errors import InputError

T = TypeVar("T")
CHECK_SECONDS = 120  # a healthy node answers in a few, and this leaves it time to unpack our code


def alive_nodes() -> list[Node]:
    """Return the Ray nodes that are up at this moment, with their CPUs and GPUs."""
    return [
        Node(
            name=f"{node['NodeManagerHostname']} [{node['NodeID'][:8]}]",
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            id=node["NodeID"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def settle_shape(plan: PackedPlan, demand: Demand, private: bool, say: Callable[[str], None]) -> Shape:
    """Choose the replicas, CPUs and GPUs of each trial, or raise `InputError` if the nodes can never provide them."""
    wanted = plan.resources
    nodes = alive_nodes()
    if private:
        uses_apple_gpu = plan.has_mps and wanted.gpus_per_replica != 0
        shape = choose_shape(wanted, nodes, demand, single_device=uses_apple_gpu)
        if not shape.fits(nodes):
            raise refuse_shape(shape, nodes, uses_apple_gpu)
        return shape
    shape = shape_on_cluster(wanted, nodes, possible_growth(), demand)
    if not shape.fits(nodes):
        say(f"Waiting for the cluster to grow: a cell needs {shape}.")
    return shape


def check_visibility(paths: list[str], shape: Shape, store: str, probe: str) -> None:
    """Check that each node that can hold a replica can read these paths, and can use the same store as we do.

    `probe` names a file that this process has just written to the store, which each node must be able to see.
    """
    check = partial(describe_unreachable, store, probe, paths)
    answers = {node: _call_on(node, check) for node in alive_nodes() if shape.room_on(node)}
    for node, answer in answers.items():
        try:
            problem = ray.get(answer, timeout=CHECK_SECONDS)
        except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError, ray.exceptions.WorkerCrashedError):
            continue  # a node that has just gone will run nothing
        except (ray.exceptions.RayError, TimeoutError) as error:
            problem = f"cannot run masksweep ({str(error).strip().splitlines()[-1]}). Install its dependencies there"
        if problem:
            raise InputError(f"node {node.name} {problem}.")


def _call_on(node: Node, function: Callable[[], T]) -> "ray.ObjectRef[T]":
    placement = NodeAffinitySchedulingStrategy(node.id, soft=False)
    return ray.remote(lambda: function()).options(num_cpus=0, scheduling_strategy=placement).remote()

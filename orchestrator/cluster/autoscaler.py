"""Finds which nodes a cluster's autoscaler can start, so that trials are sized for GPUs that are not up yet.

Ray has no interface for this, so the autoscaler's own configuration is read.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from orchestrator.cluster.trial_shape import Node, Shape, choose_shape, refuse_shape
from orchestrator.execute.executor import Demand
from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError, one_line

MOST_NODES = 1000
# KubeRay sets these two variables in its pods.
KUBERAY_CLUSTER = "RAY_CLUSTER_NAME"
KUBERAY_NAMESPACE = "RAY_CLUSTER_NAMESPACE"
NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Growth:
    """The nodes that a cluster can have once its autoscaler has started all that it may."""

    head: list[Node]
    workers: list[Node]
    """Each type of worker, repeated as often as its own limit allows."""
    most_workers: int
    """The limit on all types together."""
    unreadable: str | None = None
    """Why a KubeRay cluster's configuration could not be read, if it could not."""

    def best(self, worth: Callable[[Node], Any]) -> list[Node]:
        """Return the nodes of the fully grown cluster: its head, and as many workers as the autoscaler may start.

        If not all possible workers can be started, those to which the function `worth` gives the most are chosen.
        """
        return self.head + sorted(self.workers, key=worth, reverse=True)[: self.most_workers]


NO_GROWTH = Growth([], [], 0)


def growth_of(config: dict[str, Any]) -> Growth:
    """Return the nodes that an autoscaler may start, given its configuration in the form that `ray up` writes."""
    most = min(config.get("max_workers", MOST_NODES), MOST_NODES)
    head = []
    workers = []
    for name, kind in config.get("available_node_types", {}).items():
        node = Node(name, kind.get("resources", {}).get("CPU", 0), kind.get("resources", {}).get("GPU", 0))
        is_head = name == config.get("head_node_type")
        if is_head:
            head.append(node)
        workers += [node] * min(kind.get("max_workers", 0 if is_head else most), most)
    return Growth(head, workers, most)


def _kuberay_growth() -> Growth:
    """Ask Kubernetes for a KubeRay cluster's configuration, and return the nodes that its autoscaler can start."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    namespace = os.environ.get(KUBERAY_NAMESPACE) or NAMESPACE_FILE.read_text().strip()
    cluster = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{os.environ[KUBERAY_CLUSTER]}")
    if not cluster["spec"].get("enableInTreeAutoscaling"):
        return NO_GROWTH
    return growth_of(autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster))


def possible_growth() -> Growth:
    """Return the nodes that this cluster's autoscaler can start, or none unless it uses KubeRay or `ray up`."""
    if KUBERAY_CLUSTER in os.environ:
        try:
            return _kuberay_growth()
        except Exception as error:
            return Growth([], [], 0, unreadable=one_line(error)[:200])
    try:  # `ray up` leaves its configuration on the head
        return growth_of(YAML(typ="safe").load(Path("~/ray_bootstrap_config.yaml").expanduser()))
    except Exception:  # resources.wait covers a cluster that this misses
        return NO_GROWTH


def shape_on_cluster(wanted: Resources, nodes: list[Node], growth: Growth, demand: Demand) -> Shape:
    """Choose trial resources that the cluster can provide now or after it has grown, or raise `InputError`."""
    future = growth.best(lambda node: (node.gpus, node.cpus))
    gpus_now = any(node.gpus for node in nodes)
    if growth.unreadable and not gpus_now and wanted.gpus_per_replica is None:
        raise InputError(
            f"this KubeRay cluster has no GPU now, and whether it can start any is unknown ({growth.unreadable}). Set "
            "resources.gpus_per_replica=1 and resources.wait=true to wait for them, or gpus_per_replica=0 to use CPUs."
        )
    gpus_to_come = not gpus_now and any(node.gpus for node in future)
    cpus_to_come = bool(future) and not any(node.cpus for node in nodes)
    shape = choose_shape(wanted, future if gpus_to_come or cpus_to_come else nodes, demand)
    largest = growth.best(shape.room_on)
    if not (wanted.wait or shape.fits(nodes) or shape.fits(largest)):
        raise refuse_shape(shape, largest or nodes)
    return shape

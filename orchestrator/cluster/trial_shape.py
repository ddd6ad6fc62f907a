"""Chooses how many replicas a trial gets, and how many CPUs and GPUs each has. This is arithmetic, and needs no Ray."""

import math
from dataclasses import dataclass

from orchestrator.console.terminal import count
from orchestrator.execute.executor import Demand
from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError

CPU_REPLICAS_PER_NODE = 4  # each holds a model and its activations, so memory runs out before cores do
LEAST_IMAGES_PER_REPLICA = 16  # of a training batch; with fewer, adding up the gradients outweighs computing them


@dataclass(frozen=True)
class Node:
    """A machine of a Ray cluster, with the CPUs and GPUs that it offers."""

    name: str
    cpus: float
    gpus: float
    id: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.cpus:g} CPUs, {self.gpus:g} GPUs)"


@dataclass(frozen=True)
class Shape:
    """The resources of one trial: its number of replicas, and the CPUs and GPUs of each replica."""

    replicas: int
    cpus: int
    gpus: float
    one_node: bool = False
    """Whether all the replicas must be on the same node."""

    def room_on(self, node: Node) -> int:
        """Return how many replicas a node can hold. A replica's fraction of a GPU cannot be spread over two GPUs."""
        by_gpus = int(node.gpus) * math.floor(1 / self.gpus + 1e-9) if self.gpus else math.inf
        return int(min(node.cpus // self.cpus, by_gpus))

    def slots(self, nodes: list[Node]) -> int:
        """Return how many trials with these resources can run at the same time on these nodes."""
        rooms = [self.room_on(node) for node in nodes]
        if self.one_node:
            return sum(room // self.replicas for room in rooms)
        return sum(rooms) // self.replicas

    def fits(self, nodes: list[Node]) -> bool:
        """Return whether these nodes have room for all of a trial's replicas."""
        return sum(self.room_on(node) for node in nodes) >= self.replicas

    def __str__(self) -> str:
        text = f"{count(self.replicas, 'replica')} of {count(self.cpus, 'CPU')}"
        if self.gpus:
            text += f" and {self.gpus:g} GPU"
        return text


def choose_shape(wanted: Resources, nodes: list[Node], demand: Demand, single_device: bool = False) -> Shape:
    """Choose each trial's resources, filling in whatever the sweep file's `resources` leave open.

    While there are more cells than room for replicas, each trial gets one replica. With fewer cells, trials get more
    replicas, so that no hardware idles. `single_device` is for a Mac, whose one GPU serves one replica.
    """
    gpus = wanted.gpus_per_replica
    if gpus is None:
        gpus = float(any(node.gpus for node in nodes))
    usable = [node for node in nodes if node.cpus >= 1 and (node.gpus or not gpus)]
    usual_per_node = 1 if single_device else CPU_REPLICAS_PER_NODE

    def cpus_with(replicas_per_node: int) -> int:
        shares = (node.cpus * gpus // node.gpus if gpus else node.cpus // replicas_per_node for node in usable)
        return wanted.cpus_per_replica or max(int(min(shares, default=1)), 1)

    rooms = [Shape(1, cpus_with(usual_per_node), gpus).room_on(node) for node in usable]
    replicas = wanted.replicas or _default_replicas(rooms, demand, gpus)
    at_once = replicas * min(demand.cells, wanted.max_concurrent or demand.cells)
    cpus = cpus_with(max(wanted.replicas or 1, min(usual_per_node, at_once)))  # fewer replicas get more CPUs each
    trains = demand.batch is not None
    return Shape(replicas, cpus, gpus, one_node=not wanted.replicas and trains and replicas > 1)


def _default_replicas(rooms: list[int], demand: Demand, gpus: float) -> int:
    """Return how many replicas a trial gets by default: the most that still let every cell run at once.

    `rooms` has the number of replicas that each node can hold. The result is at least 1.
    """
    if 0 < gpus < 1:  # replicas of one cell would only take turns on the card
        return 1
    if demand.batch is None:  # replicas that only evaluate hardly talk to each other, so they may be on any nodes
        return max(min(sum(rooms) // demand.cells, demand.chunks or sum(rooms)), 1)
    most = min(demand.batch // LEAST_IMAGES_PER_REPLICA, max(rooms, default=1))
    for size in range(most, 1, -1):
        if sum(room // size for room in rooms) >= demand.cells:
            return size
    return 1


def replicas_at_once(shape: Shape, wanted: Resources, nodes: list[Node], cells: int) -> int:
    """Return how many replicas, over all trials, will be running at the same time."""
    trials = min(shape.slots(nodes), cells, wanted.max_concurrent or cells)
    return trials * shape.replicas


def refuse_shape(shape: Shape, nodes: list[Node], apple: bool = False) -> InputError:
    """Return the error for a trial that needs more than the nodes have, naming the setting to lower."""
    room = sum(shape.room_on(node) for node in nodes)
    if room:
        key = "replicas"
    elif shape.gpus and not any(node.gpus for node in nodes):
        key = "gpus_per_replica"
    else:
        key = "cpus_per_replica"
    remedy = f"Lower resources.{key}, add nodes, or set resources.wait=true to wait for them."
    if room and shape.gpus and apple:
        remedy = "A Mac has one GPU. Leave resources.replicas out, or set resources.gpus_per_replica=0 to use its CPUs."
    elif room and shape.gpus:
        remedy += " A lower resources.gpus_per_replica lets replicas share a GPU, and 0 runs them on CPUs."
    listed = "; ".join(str(node) for node in nodes[:8])
    if len(nodes) > 8:
        listed += " ..."
    return InputError(f"a cell needs {shape}, but the cluster has room for {room}: {listed}. {remedy}")

"""How many replicas a trial gets, and whether the cluster can ever give them. Plain arithmetic over nodes."""

import math
from dataclasses import dataclass

from orchestrator.sweep.resources import Resources
from tasks.core.errors import InputError

CPU_REPLICAS_A_NODE = 4  # each holds a model and its activations, so memory is the limit before cores are
LEAST_IMAGES_A_REPLICA = 16  # of a training batch; with fewer, adding up the gradients outweighs computing them


@dataclass(frozen=True)
class Node:
    name: str
    cpus: float
    gpus: float
    id: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.cpus:g} CPUs, {self.gpus:g} GPUs)"


@dataclass(frozen=True)
class Shape:
    replicas: int
    cpus: int
    gpus: float
    one_node: bool = False

    def room_on(self, node: Node) -> int:
        """How many replicas the node can hold. A fraction of a GPU cannot straddle two."""
        by_gpus = int(node.gpus) * math.floor(1 / self.gpus + 1e-9) if self.gpus else math.inf
        return int(min(node.cpus // self.cpus, by_gpus))

    def places(self, nodes: list[Node]) -> int:
        """How many trials can run at the same time."""
        rooms = list(map(self.room_on, nodes))
        return sum(room // self.replicas for room in rooms) if self.one_node else sum(rooms) // self.replicas

    def fits(self, nodes: list[Node]) -> bool:
        return sum(map(self.room_on, nodes)) >= self.replicas

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.replicas} replica{'s' * (self.replicas > 1)} of {self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"


@dataclass(frozen=True)
class Demand:
    """The work that a shape is chosen for."""

    cells: int
    batch: int | None = None
    """The smallest batch among the trainings to run, if there are any."""
    chunks: int | None = None
    """The most that any cell's evaluation images are cut into. More replicas than that would have nothing to do."""


def choose_shape(wanted: Resources, nodes: list[Node], demand: Demand, single_device: bool = False) -> Shape:
    """One replica a trial while cells outnumber the places for replicas, and more when they do not."""
    cells, batch = demand.cells, demand.batch
    gpus = wanted.gpus_per_replica
    gpus = float(any(node.gpus for node in nodes)) if gpus is None else gpus
    usable = [node for node in nodes if node.cpus >= 1 and (node.gpus or not gpus)]
    usual = 1 if single_device else CPU_REPLICAS_A_NODE

    def cpus_with(replicas_a_node: int) -> int:
        shares = (node.cpus * gpus // node.gpus if gpus else node.cpus // replicas_a_node for node in usable)
        return wanted.cpus_per_replica or max(int(min(shares, default=1)), 1)

    rooms = [Shape(1, cpus_with(usual), gpus).room_on(node) for node in usable]
    replicas = wanted.replicas or _default_replicas(rooms, demand, gpus)
    at_once = replicas * min(cells, wanted.max_concurrent or cells)
    cpus = cpus_with(max(wanted.replicas or 1, min(usual, at_once)))  # fewer replicas get more CPUs each
    return Shape(replicas, cpus, gpus, one_node=not wanted.replicas and batch is not None and replicas > 1)


def _default_replicas(rooms: list[int], demand: Demand, gpus: float) -> int:
    """`rooms` is how many replicas each node can hold."""
    if 0 < gpus < 1:  # replicas of one cell would only take turns on the card
        return 1
    if demand.batch is None:  # evaluating replicas hardly talk to each other, so they may be anywhere
        return max(min(sum(rooms) // demand.cells, demand.chunks or sum(rooms)), 1)
    most = min(demand.batch // LEAST_IMAGES_A_REPLICA, max(rooms, default=1))
    return next((size for size in range(most, 1, -1) if sum(room // size for room in rooms) >= demand.cells), 1)


def replicas_at_once(shape: Shape, wanted: Resources, nodes: list[Node], cells: int) -> int:
    """How many replicas will run at the same time."""
    trials = min(shape.places(nodes), cells, wanted.max_concurrent or cells)
    return trials * shape.replicas


def refuse_shape(shape: Shape, nodes: list[Node], apple: bool = False) -> InputError:
    room = sum(map(shape.room_on, nodes))
    if room:
        key = "replicas"
    else:
        key = "gpus_per_replica" if shape.gpus and not any(node.gpus for node in nodes) else "cpus_per_replica"
    remedy = f"Lower resources.{key}, add nodes, or set resources.wait=true to wait for them."
    if room and shape.gpus and apple:
        remedy = "A Mac has one GPU. Leave resources.replicas out, or set resources.gpus_per_replica=0 to use its CPUs."
    elif room and shape.gpus:
        remedy += " A lower resources.gpus_per_replica lets replicas share a GPU, and 0 runs them on CPUs."
    listed = "; ".join(map(str, nodes[:8])) + (" ..." if len(nodes) > 8 else "")
    return InputError(f"a cell needs {shape}, but the cluster has room for {room}: {listed}. {remedy}")

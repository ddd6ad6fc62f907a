"""How many replicas a trial gets, and whether the cluster can ever give them. Plain arithmetic over nodes."""

import math
from dataclasses import dataclass

from orchestrator.sweep.resources import Resources
from tasks.errors import InputError

CPU_REPLICAS_A_NODE = 4  # each holds a model and its activations, so memory is the limit before cores are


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

    def room_on(self, node: Node) -> int:
        """How many replicas the node can hold. A fraction of a GPU cannot straddle two."""
        by_gpus = int(node.gpus) * math.floor(1 / self.gpus + 1e-9) if self.gpus else math.inf
        return int(min(node.cpus // self.cpus, by_gpus))

    def fits(self, nodes: list[Node]) -> bool:
        return sum(map(self.room_on, nodes)) >= self.replicas

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.replicas} replica{'s' * (self.replicas > 1)} of {self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"


def choose_shape(wanted: Resources, nodes: list[Node], cells: int, single_device: bool = False) -> Shape:
    """One replica a trial while cells outnumber the places for replicas, and more when they do not."""
    gpus = wanted.gpus_per_replica
    gpus = float(any(node.gpus for node in nodes)) if gpus is None else gpus
    usable = [node for node in nodes if node.cpus >= 1 and (node.gpus or not gpus)]
    cells = min(cells, wanted.max_concurrent or cells)
    if gpus:
        cpus = min((node.cpus * gpus // node.gpus for node in usable), default=1)
    else:
        replicas_a_node = 1 if single_device else CPU_REPLICAS_A_NODE
        if wanted.replicas:
            replicas_a_node = max(wanted.replicas, min(replicas_a_node, wanted.replicas * cells))
        cpus = min((node.cpus // replicas_a_node for node in usable), default=1)
    shape = Shape(1, wanted.cpus_per_replica or max(int(cpus), 1), gpus)
    return Shape(wanted.replicas or max(sum(map(shape.room_on, usable)) // cells, 1), shape.cpus, gpus)


def refuse_shape(shape: Shape, nodes: list[Node]) -> InputError:
    room = sum(map(shape.room_on, nodes))
    key = (
        "replicas"
        if room
        else "gpus_per_replica"
        if shape.gpus and not any(n.gpus for n in nodes)
        else "cpus_per_replica"
    )
    listed = "; ".join(map(str, nodes[:8])) + (" ..." if len(nodes) > 8 else "")
    return InputError(
        f"a cell needs {shape}, but the cluster has room for {room}: {listed}. "
        f"Lower resources.{key}, add nodes, or set resources.wait=true to wait for them."
    )

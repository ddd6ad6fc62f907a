"""The requests that a trial can send to its replicas, in the order in which it sends them."""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta

import psutil

from orchestrator.execute.chunk_board import ChunkBoard, chunks_taken
from orchestrator.execute.messages import Failures, ReplicaLocation, ReplicaSettings
from orchestrator.execute.replica import Replica
from orchestrator.plan.packed_plan import PackedCell
from orchestrator.tuning.study import RungReport


def _show_only(gpus: list[str]) -> None:
    """Choose the GPUs that PyTorch will see. On AMD GPUs, Ray sets HIP_VISIBLE_DEVICES, and PyTorch prefers that."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if "HIP_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus)


@dataclass(frozen=True)
class TakeDevice:
    """Asks a new replica to set PyTorch's device and number of CPU threads, and to return the device's name."""

    settings: ReplicaSettings
    rank: int
    locations: list[ReplicaLocation]
    """Where each member of the team is, by rank."""

    def run(self, replica: Replica) -> str:
        settings = replica.settings = self.settings
        replica.rank = self.rank
        replica.locations = self.locations
        here = self.locations[self.rank]
        # NCCL connects a node's GPUs directly only if each process sees them all.
        gpus = sorted({peer.gpu for peer in self.locations if peer.node == here.node and peer.gpu is not None})
        _show_only(gpus)
        import torch

        from orchestrator.execute.open_cell import ReplicaResources
        from tasks.core.devices import best_device, device_name, take_gpu

        torch.set_num_threads(settings.cpus)
        if here.gpu is not None:
            device = take_gpu(gpus.index(here.gpu), settings.gpus)
        elif settings.accelerate:  # an older Ray does not count Apple's GPU
            device = best_device(len(self.locations))
        else:
            device = torch.device("cpu")
        replica.resources = ReplicaResources(device, threads=settings.cpus)
        gc.freeze()  # what the imports made is here to stay, and the collection after each cell need not visit it
        return device_name(device)


@dataclass(frozen=True)
class JoinTeam:
    """Asks a replica to connect to its trial's other replicas, through torch.distributed, to train as one."""

    name: str

    def run(self, replica: Replica) -> None:
        import torch.distributed as dist

        from tasks.training.team import Team, collective

        rank = replica.rank
        locations = replica.locations
        size = len(locations)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == locations[rank].address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        with collective():
            if replica.settings.scratch:  # a TCPStore would ask the name server about its peers, even on loopback
                replica.rendezvous = dist.FileStore(f"{replica.settings.scratch}/{self.name}", size)
            else:
                host = locations[0]
                listener = replica.listener.detach() if rank == 0 else None
                replica.rendezvous = dist.TCPStore(
                    host.address, host.port, size, rank == 0, timedelta(minutes=5), master_listen_fd=listener
                )
        own_gpus = len({(peer.node, peer.gpu) for peer in locations}) == size
        replica.resources.team = Team.form(replica.rendezvous, rank, size, replica.resources.device, own_gpus)


@dataclass(frozen=True)
class Begin:
    """Asks a replica to make this the cell that later requests refer to, and to free the previous cell's model."""

    cell: PackedCell

    def run(self, replica: Replica) -> None:
        replica.open(self.cell)


@dataclass(frozen=True)
class ListMissing:
    """Asks a replica for the ids of the current cell's training and evaluations that the store still lacks."""

    def run(self, replica: Replica) -> list[str]:
        return replica.cell.missing_steps()


@dataclass(frozen=True)
class Train:
    """Asks a replica to train the current cell's model, from its last checkpoint if there is one.

    With `until`, training pauses after that many epochs with masks, and the result is the holdout score there.
    Otherwise it runs to the end, and the weights are saved.
    """

    until: int | None = None

    def run(self, replica: Replica) -> RungReport | None:
        from orchestrator.execute.training import train

        return train(replica.cell, replica.settings.checkpoint_seconds, self.until)


@dataclass(frozen=True)
class Prepare:
    """Asks a replica to run and save these evaluations' one-off computations, such as optimising a patch."""

    steps: list[str]

    def run(self, replica: Replica) -> Failures:
        return replica.evaluations.prepare(self.steps)


@dataclass(frozen=True)
class Evaluate:
    """Asks a replica to run these evaluations on chunks of images that no other has taken, until none is left."""

    steps: list[str]
    board: ChunkBoard
    assignment: int
    chunks: int

    def run(self, replica: Replica) -> Failures:
        taken = chunks_taken(self.board, self.assignment, self.chunks)
        return replica.evaluations.evaluate(self.steps, taken.__next__, self.board.contested)


@dataclass(frozen=True)
class Finish:
    """Asks a replica to join each evaluation's results over all chunks of images, and to store it as finished.

    A chunk whose results were lost is evaluated again.
    """

    steps: list[str]

    def run(self, replica: Replica) -> Failures:
        return replica.evaluations.finish(self.steps)

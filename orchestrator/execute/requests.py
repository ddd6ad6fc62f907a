"""What a replica can be asked to do, in the order in which it is."""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta

import psutil

from orchestrator.execute.board import Board, chunks_taken
from orchestrator.execute.messages import Failures, Place, ReplicaSettings, Rung
from orchestrator.execute.replica import Replica
from orchestrator.plan.packed import PackedCell


def _show_only(gpus: list[str]) -> None:
    """Choose the GPUs that PyTorch will see. On AMD's, Ray sets HIP_VISIBLE_DEVICES, and PyTorch prefers that."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if "HIP_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus)


@dataclass(frozen=True)
class TakeDevice:
    """Answers with the device's name."""

    settings: ReplicaSettings
    rank: int
    places: list[Place]

    def run(self, replica: Replica) -> str:
        settings, here = self.settings, self.places[self.rank]
        replica.settings, replica.rank, replica.places = settings, self.rank, self.places
        # NCCL connects a node's GPUs directly only if each process sees them all.
        gpus = sorted({place.gpu for place in self.places if place.node == here.node and place.gpu is not None})
        _show_only(gpus)
        import torch

        from orchestrator.execute.cell import ReplicaResources
        from tasks.core.devices import best_device, device_name, take_gpu

        torch.set_num_threads(settings.cpus)
        if here.gpu is not None:
            device = take_gpu(gpus.index(here.gpu), settings.gpus)
        else:  # an older Ray does not count Apple's GPU
            device = best_device(len(self.places)) if settings.accelerate else torch.device("cpu")
        replica.resources = ReplicaResources(device, threads=settings.cpus)
        gc.freeze()  # what the imports made is here to stay, and the collection after each cell need not visit it
        return device_name(device)


@dataclass(frozen=True)
class JoinTeam:
    name: str

    def run(self, replica: Replica) -> None:
        import torch.distributed as dist

        from tasks.training.team import Team, collective

        rank, places, scratch = replica.rank, replica.places, replica.settings.scratch
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == places[rank].address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        with collective():
            if scratch:  # a TCPStore asks the name server about its peers, even on loopback
                replica.meeting = dist.FileStore(f"{scratch}/{self.name}", len(places))
            else:
                host, listener = places[0], replica.listener.detach() if rank == 0 else None
                replica.meeting = dist.TCPStore(
                    host.address, host.port, len(places), rank == 0, timedelta(minutes=5), master_listen_fd=listener
                )
        own_gpus = len({(place.node, place.gpu) for place in places}) == len(places)
        replica.resources.team = Team.form(replica.meeting, rank, len(places), replica.resources.device, own_gpus)


@dataclass(frozen=True)
class Begin:
    cell: PackedCell

    def run(self, replica: Replica) -> None:
        replica.open(self.cell)


@dataclass(frozen=True)
class Survey:
    """Answers with the ids of the cell's steps that are still to do."""

    def run(self, replica: Replica) -> list[str]:
        return replica.cell.survey()


@dataclass(frozen=True)
class Train:
    """To the end, or else to a rung, which is then the answer."""

    until: int | None = None

    def run(self, replica: Replica) -> Rung | None:
        from orchestrator.execute.training import train

        return train(replica.cell, replica.settings.checkpoint_seconds, self.until)


@dataclass(frozen=True)
class Prepare:
    steps: list[str]

    def run(self, replica: Replica) -> Failures:
        return replica.evaluations.prepare(self.steps)


@dataclass(frozen=True)
class Evaluate:
    steps: list[str]
    board: Board
    assignment: int
    chunks: int

    def run(self, replica: Replica) -> Failures:
        taken = chunks_taken(self.board, self.assignment, self.chunks)
        return replica.evaluations.evaluate(self.steps, taken.__next__, self.board.contested)


@dataclass(frozen=True)
class Finish:
    steps: list[str]

    def run(self, replica: Replica) -> Failures:
        return replica.evaluations.finish(self.steps)

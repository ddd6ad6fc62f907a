"""Replicas that train together: two real processes in a real gloo group, with their models on simulated GPUs."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.execute.messages import ReplicaLocation, ReplicaSettings
from orchestrator.execute.replica import Replica
from orchestrator.execute.requests import JoinTeam, TakeDevice
from tasks.checks.suite import team_check
from tasks.core.errors import TeamBroken
from tasks.scoring.scorer import ViewScorer
from tasks.training.backward import Backward
from tasks.training.losses import Objective
from tasks.training.team import Team
from tests.own_loss import Steady
from tests.standin import StandIn

pytestmark = pytest.mark.heavy

IMAGES, LABELS = torch.arange(8 * 12).cos().view(8, 3, 2, 2), np.arange(8) % 4
PYTORCH_TIMEOUT = timedelta(seconds=0.1)  # stands for its default of 30 minutes


class Layers(nn.Module):
    """Notes when the backward pass reaches its first layer, and runs out of memory there above `most` images."""

    def __init__(self, events, most=8, shared=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(12, 6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.events, self.most, self.shared = events, most, shared

    def reached(self, gradient):
        self.events.append("first layer")
        if len(gradient) > self.most:
            raise torch.OutOfMemoryError

    def forward(self, x):
        x = self.first(x.flatten(1))
        x.register_hook(self.reached)
        for _ in range(2):
            x = checkpoint(self.middle, x, use_reentrant=True) if self.shared else self.middle(x)
        return self.last(x)


def two_steps(team, most=8, shared=False):
    """Compute one batch's gradients twice, and return the second time's gradients and order of events."""
    events = []
    model = Layers(events, shared=shared)
    own = slice(team.rank, None, team.size)
    backward = Backward(ViewScorer(model), 8, team, mixed=False, bucket_values=20)
    with mock.patch.object(
        dist, "all_reduce", lambda *a, real=dist.all_reduce, **k: events.append("sum") or real(*a, **k)
    ):
        for limit in (8, most):
            model.most = limit
            events.clear()
            backward(IMAGES[own], LABELS[own], np.zeros((8, 1, 0, 4), int)[own], seed=0)
    return backward.gradients.buffer.numpy(), events


def own_loss_gradients(team, images):
    """One batch's gradients under a strategy's own loss, with batch norm. With one image, a replica has none."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4))
    own = slice(team.rank, images, team.size)
    objective = Objective(Steady(), margin=3)
    boxes = np.array([[[[0, 0, 1, 2]], [[0, 1, 2, 2]]]] * 8)
    inputs, boxes = objective.with_unmasked_view(IMAGES[own], IMAGES[own], boxes[own])
    backward = Backward(ViewScorer(model), 8, team, mixed=False, bucket_values=20)
    backward(inputs, LABELS[own], boxes, 0, objective)
    return backward.gradients.buffer.numpy()


def replica_at(rank, places, share, scratch=None):
    """A real replica, without Ray."""
    replica, settings = Replica(), ReplicaSettings("", gpus=share, scratch=scratch)
    take = TakeDevice(settings, rank, [ReplicaLocation(node, "127.0.0.1", 0, gpu) for node, gpu in places])
    assert take.run(replica) == "stand-in"
    return replica


def test_a_team_on_amd_cards_sees_all_of_its_nodes(monkeypatch):
    """Ray gives each replica one card in HIP_VISIBLE_DEVICES, and PyTorch's own parser says what it then sees."""
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with StandIn():
        replica_at(0, [("a", "5"), ("a", "2")], 1)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert torch.cuda._parse_visible_devices() == [2, 5]


def sum_after_a_late_arrival(team):
    """One replica is busy for longer than PyTorch would wait, as when it downloads a data set."""
    if team.rank == 1:
        time.sleep(3 * PYTORCH_TIMEOUT.total_seconds())
    return team.sum(torch.ones(1)).item()


def member(rank, scratch):
    dist.distributed_c10d.default_pg_timeout = PYTORCH_TIMEOUT
    with StandIn() as card:
        with mock.patch("torch.cuda.set_device") as set_device:
            replica_at(rank, [("a", "5"), ("a", "2"), ("b", "0")], 1)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,5"
        assert set_device.call_args[0][0].index == 1 - rank
        replica = replica_at(rank, [("a", "3")] * 2, 0.5, scratch)
        JoinTeam("meeting").run(replica)
        team = replica.resources.team
        assert team == Team(rank, 2, through_host=True)
        assert card.share == 0.5
        results = {"one card": team_check(card.device, team).run()}
    with StandIn("mps") as card:
        results["one Mac"] = team_check(card.device, team).run()
    team = Team(rank, 2)
    results["late sum"] = sum_after_a_late_arrival(team)
    results["timeout"] = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    results["plain"], results["shared"] = two_steps(team), two_steps(team, shared=True)
    results["tight"] = two_steps(team, most=1 if rank else 8)
    results["own loss"] = [own_loss_gradients(team, images) for images in (7, 1)]
    return results


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(member, (0, 1), [str(tmp_path_factory.mktemp("team"))] * 2, timeout=300))


@pytest.mark.parametrize("place", ["one card", "one Mac"])
def test_replicas_that_share_a_gpu_train_as_one(members, place):
    assert [(found[place].status, found[place].detail[:4]) for found in members] == [("ok", "gloo")] * 2, members


def test_gradients_are_on_their_way_before_the_backward_pass_ends(members):
    assert members[0]["plain"][1] == ["sum", "sum", "first layer", "sum"]


@pytest.mark.parametrize("case", ["plain", "shared", "tight"])
def test_the_teams_gradients_are_the_whole_batchs(members, case):
    """In `tight`, one replica runs out of memory three times, after it has sent some of its gradients."""
    for found in members:
        np.testing.assert_allclose(found[case][0], two_steps(Team())[0], rtol=1e-4, atol=1e-6)
    assert members[1]["tight"][1] == ["sum", "sum", *["first layer"] * 7, "sum"]


def test_a_strategys_own_loss_gives_a_team_the_gradients_of_one_replica(members):
    for found in members:
        alone = [own_loss_gradients(Team(), images) for images in (7, 1)]
        np.testing.assert_allclose(found["own loss"], alone, rtol=1e-4, atol=1e-5)


def test_a_collective_outwaits_a_download(members):
    assert [found["late sum"] for found in members] == [2, 2]
    assert members[0]["timeout"] >= timedelta(hours=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL would work")
def test_nccl_is_set_up_at_once_and_its_error_is_passed_on(tmp_path):
    with pytest.raises(TeamBroken, match="NCCL|NVIDIA|accelerator") as raised:
        Team.form(dist.FileStore(str(tmp_path / "meeting"), 2), 0, 2, torch.device("cuda", 0), own_gpus=True)
    assert str(raised.value).split() == str(raised.value.__cause__).split()

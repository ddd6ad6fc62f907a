"""The training loop against plain PyTorch: resuming, batch norm over several replicas, and checkpoints."""

import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tasks.core.errors import InputError
from tasks.training.hooks import TrainingHooks
from tasks.training.loop import Training
from tasks.training.team import Team
from tasks.training.team_batch_norm import TeamBatchNorm
from tests.helpers import CNN, TINY, training_of


class StopsEvery(TrainingHooks):
    """Hooks that stop a training after every few batches, and keep its checkpoint in memory."""

    def __init__(self, steps):
        self.steps, self.asked, self.saved = steps, 0, None

    def wants_stop(self):
        self.asked += 1
        return self.asked % self.steps == 0

    def load_checkpoint(self):
        return self.saved

    def save_checkpoint(self, data):
        self.saved = data


def test_steps_match_a_plain_loop(here):
    ours = training_of("greedy", CNN, images=8, epochs=2, weight_decay=0.01)
    model, choose = copy.deepcopy(ours.model), copy.deepcopy(ours)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.01)
    decoded = ours.images.decode(np.arange(8))
    images = ours.images.preprocess.normalise(decoded.pixels)
    for _ in range(2):
        choose.model.load_state_dict(model.state_dict())
        views = images.repeat_interleave(2, 0)
        for view, boxes in zip(
            views, choose._choose(choose.strategy, decoded, images, 0)[0].reshape(16, 2, 4), strict=True
        ):
            for top, left, bottom, right in boxes:
                view[:, top:bottom, left:right] = 0
        optimizer.zero_grad()
        F.cross_entropy(model.train()(views), torch.tensor(decoded.labels.repeat(2))).backward()
        optimizer.step()
    assert ours.run()
    torch.testing.assert_close(ours.model.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("strategy", "model", "recipe"),
    [
        ("recall", CNN, {"optimizer": "adamw", "schedule": "one_cycle"}),
        ("greedy", TINY | {"args": TINY["args"] | {"drop_rate": 0.2}}, {"search": "frozen", "schedule": "cosine"}),
        ("cutout", TINY, {"epochs": 7}),
        ("greedy_3x3", CNN, {"augment": "rand-m9-mstd0.5", "warmup_epochs": 1, "ema": 0.7, "layer_decay": 0.8}),
    ],
)
def test_a_resumed_training_is_bit_for_bit_the_same(here, strategy, model, recipe):
    whole = training_of(strategy, model, images=10, batch_size=4, unmasked_epochs=1, **recipe)
    untrained = copy.deepcopy(whole.model)
    whole.run()
    hooks = StopsEvery(2)  # an epoch has three batches, so stops fall both inside epochs and between them
    finished = False
    while not finished:
        resumed = Training(copy.deepcopy(untrained), whole.images, whole.strategy, whole.recipe, whole.patch, seed=0)
        finished = resumed.run(hooks)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert hooks.asked == whole.state.step
    assert (resumed.state.memory == whole.state.memory).all()
    assert [point["loss"] for point in resumed.state.curve] == [point["loss"] for point in whole.state.curve]


def test_a_frozen_search_runs_once(here):
    frozen = training_of("greedy_3x3", search="frozen", unmasked_epochs=1, epochs=2)
    frozen.run()
    assert [(p["phase"], p["search_passes"]) for p in frozen.state.curve] == [
        ("unmasked", 0),
        ("search", 17),
        ("masked", 0),
        ("masked", 0),
    ]
    assert frozen.summary()["search_passes"] == 8.5
    assert frozen.state.picks[..., 2:].min() > 0


@pytest.mark.parametrize("batch_norm", ["train", "frozen"])
def test_batch_norm_and_a_last_batch_of_one(here, batch_norm):
    run = training_of("plain", CNN, images=9, batch_norm=batch_norm, precision="mixed")
    assert run.run()
    assert [point["images"] for point in run.state.curve] == [9, 9]
    assert bool(run.model.bn1.running_mean.any()) == (batch_norm == "train")


def test_a_nan_loss_names_the_remedy(here):
    with pytest.raises(InputError, match="loss became nan.*Lower train.lr"):
        training_of("plain", lr=1e30).run()


def test_batch_statistics_do_not_drift_over_masked_areas():
    maps = torch.randn(32, 16, 48, 48).contiguous(memory_format=torch.channels_last)
    maps[:, :, :32] = 1.37
    with TeamBatchNorm(Team(), real=True):
        ours = torch.nn.BatchNorm2d(16)(maps)
    torch.testing.assert_close(ours, torch.nn.BatchNorm2d(16).double()(maps.double()).float(), rtol=0, atol=1e-5)


def test_team_batch_norm_is_batch_norm_over_the_whole_batch():
    class Twins(Team):
        """Two replicas that hold the same images."""

        def sum(self, tensor):
            return tensor.mul_(2)

    ours, plain = torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3)
    ours.weight.data = plain.weight.data = torch.tensor([0.5, -2.0, 3.0])
    half, pull = torch.randn(4, 3, 5, 5) * 3 + 7, torch.randn(4, 3, 5, 5)
    whole = half.repeat(2, 1, 1, 1).requires_grad_()
    with TeamBatchNorm(Twins(size=2), real=True):
        out = ours(half.requires_grad_())
    (out * pull).sum().backward()
    ((expected := plain(whole)) * pull.repeat(2, 1, 1, 1)).sum().backward()
    torch.testing.assert_close(
        (out, half.grad, 2 * ours.weight.grad), (expected[:4], whole.grad[:4], plain.weight.grad)
    )
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


class Clocked(StopsEvery):
    """Hooks whose first checkpoint write lasts until the training has run two more batches."""

    def __init__(self, seconds):
        super().__init__(steps=10**6)
        self.checkpoint_seconds, self.writes, self.went_on = seconds, [], threading.Event()

    def report(self, share_done, curve):
        if self.asked == 3:
            self.went_on.set()

    def save_checkpoint(self, data):
        self.writes.append((self.went_on.wait(20), data))


def test_checkpoints_follow_the_clock_and_not_the_epochs(here):
    hooks = Clocked(300)
    assert training_of("rand", epochs=3).run(hooks)
    assert not hooks.writes


def test_training_goes_on_while_a_checkpoint_is_written_and_leaves_it_whole(here):
    whole, resumed, hooks = training_of("recall", CNN), training_of("recall", CNN), Clocked(0)
    assert whole.run(hooks)
    overlapped, hooks.saved = hooks.writes[0]
    assert overlapped
    assert resumed.run(hooks)
    assert hooks.asked == 6 + 5
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("at_a_stop", [False, True])
def test_a_checkpoint_that_cannot_be_written_fails_the_training(here, at_a_stop):
    class FullDisk(StopsEvery):
        checkpoint_seconds = 300 if at_a_stop else 0

        def save_checkpoint(self, data):
            raise InputError("no space left")

    with pytest.raises(InputError, match="no space left"):
        training_of("rand").run(FullDisk(2 if at_a_stop else 10**6))

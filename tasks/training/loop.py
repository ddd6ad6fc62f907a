"""The training loop, which every replica of a model runs on its own slice of each batch.

Data order and random draws depend on the seed and the batch's number, never on the number of replicas or on an
interruption. So a resumed run ends with the same weights, and a checkpoint suits any number of replicas. In this module
a "step" is one batch.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import upload
from tasks.core.errors import Diverged, InputError
from tasks.core.sizes import Size
from tasks.core.values import Validation
from tasks.data.augmentation import Augmentation
from tasks.data.loader import Decoded, Images
from tasks.data.skip_limit import check_skipped
from tasks.scoring.token_scorers import scorer_for
from tasks.training.backward import Backward
from tasks.training.base import Batch, Strategy
from tasks.training.checkpointer import Checkpointer
from tasks.training.frozen_layers import freeze
from tasks.training.hooks import TrainingHooks
from tasks.training.optimiser import Optimiser
from tasks.training.phases import (
    MASKED,
    SEARCH,
    UNMASKED,
    Phase,
    phases,
)
from tasks.training.recipe import Recipe
from tasks.training.state import TrainingState
from tasks.training.strategies import Plain
from tasks.training.summary import TrainingSummary, summarise
from tasks.training.team import Team

TRAINING_VERSION = 1  # part of every training's id: raise it whenever the loop computes something else
BATCHES_AHEAD = 4
# Each kind of random draw has a stream of its own, which these numbers select.
_ORDER_STREAM = 0
_MASK_STREAM = 1
_MODEL_STREAM = 2
_ALTERING_STREAM = 3


class StepTotals(NamedTuple):
    """One batch's totals over all the replicas that train a model together.

    They count images, loss, correct predictions, the mask search's forward passes, and requests to stop. They are
    summed as one tensor, so that each batch waits for the device only once.
    """

    images: float
    loss: float
    hits: float
    passes: float
    stops: float
    """How many replicas have been asked to stop."""


class Choice(NamedTuple):
    """The masks that a strategy chose for a batch, and the integers that it keeps per image for the next epoch."""

    boxes: np.ndarray
    """The masks, as boxes [N, views, masks, 4]."""
    memory: np.ndarray
    """The remembered integers [N, memory_size]."""


class Training:
    """One training of a model with a masking strategy, which can be stopped and resumed exactly.

    The model must already be on its device, and is trained in place.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        strategy: Strategy,
        recipe: Recipe,
        patch: Size,
        seed: int,
        team: Team | None = None,
    ) -> None:
        self.model = model
        self.images = images
        self.strategy = strategy
        self.recipe = recipe
        self.patch = patch
        self.seed = seed
        self.team = team or Team()
        self.device = next(model.parameters()).device
        mixed = recipe.precision == "mixed"
        self._frozen_norms = freeze(model, recipe.freeze)
        if recipe.batch_norm == "frozen":
            self._frozen_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        self._augment = None
        if recipe.augment != "none":
            self._augment = Augmentation(recipe.augment, images.preprocess, images.size, seed)
        fill = images.preprocess.fill_value(recipe.colour(strategy))
        self.scorer = scorer_for(model, fill, recipe.drops(strategy), mixed=mixed, guard=False)
        self.steps_per_epoch = math.ceil(len(images) / recipe.batch_size)
        unit = self.scorer.unit(images.size)
        self.phases = phases(recipe, strategy, len(images), images.size, patch, unit)
        self._declared_passes = strategy.views_searched(images.size, patch, unit)
        self.state = TrainingState(np.full((len(images), strategy.memory_size), -1, np.int64))
        self._max_images = math.ceil(min(recipe.batch_size, len(images)) / self.team.size)
        self.backward = Backward(self.scorer, self._max_images, self.team, mixed)

    def run(self, hooks: TrainingHooks | None = None) -> bool:
        """Train from the latest checkpoint, and return whether the training has finished.

        False means that the hooks stopped or paused it, and that a checkpoint has been saved.
        """
        hooks = hooks or TrainingHooks()
        self._resume(hooks)
        state = self.state
        pause_step = math.inf if hooks.pause_after is None else self.step_after(hooks.pause_after)
        if state.step >= pause_step:
            return False
        self.model.train()
        for module in self._frozen_norms:
            module.eval()
        total_work = sum(phase.steps * phase.cost for phase in self.phases)
        work_done = 0.0
        first = 0
        with Checkpointer(hooks.save_checkpoint, hooks.checkpoint_seconds) as checkpoints:
            for phase in self.phases:
                last = first + phase.steps
                for stop_requested in self._run_phase(phase, first, last, hooks):
                    stop = stop_requested or state.step == pause_step
                    if self.team.rank == 0 and phase.name == UNMASKED and state.step == last:
                        hooks.save_unmasked(self.model, state.curve)
                    hooks.report((work_done + (state.step - first) * phase.cost) / total_work, state.curve)
                    if self.team.rank == 0 and (stop or checkpoints.due()):
                        checkpoints.save(state.snapshot(self.model))
                    if stop:
                        return False
                work_done += (last - first) * phase.cost
                first = last
        if state.average:
            self.model.load_state_dict(state.average)
        self.model.eval()
        return True

    def step_after(self, masked_epoch: int) -> int:
        """Return how many batches the whole training has run once it has finished `masked_epoch` epochs with masks."""
        return sum(phase.steps for phase in self.phases[:-1]) + masked_epoch * self.steps_per_epoch

    def _resume(self, hooks: TrainingHooks) -> None:
        """Load the latest checkpoint, and skip the unmasked epochs if another training has already run them."""
        checkpoint = hooks.load_checkpoint()
        if checkpoint is not None:
            self.state = TrainingState.from_bytes(checkpoint, self.model)
        unmasked_steps = self.recipe.unmasked_epochs * self.steps_per_epoch
        if self.state.step >= unmasked_steps:
            return
        found = hooks.load_unmasked()
        # The result may reach the store while the replicas are looking, so it is used only if all have found it.
        all_found = self.team.gather(np.array([found is not None]), self.device).all()
        if all_found and found is not None:
            weights, curve = found
            self.model.load_state_dict(safetensors.torch.load(weights))
            self.state = TrainingState(self.state.memory, unmasked_steps, curve=curve)

    def summary(self) -> TrainingSummary:
        """Return a finished training's time, the cost of its mask search, and how many images were unreadable."""
        return summarise(self.state.curve, self.strategy, self._count_skipped())

    def example_picks(self, count: int = 6) -> tuple[np.ndarray, np.ndarray]:
        """Return a few fixed uint8 images [N, C, H, W], and the masks [N, views, masks, 4] now chosen for them."""
        decoded = self.images.decode(np.unique(np.linspace(0, len(self.images) - 1, count).astype(int)))
        images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
        return decoded.pixels.numpy(), self._choose(self.strategy, decoded, images, epoch=0).boxes

    def _run_phase(self, phase: Phase, first: int, last: int, hooks: TrainingHooks) -> Iterator[bool]:
        """Run the remaining batches of one part of the training: the unmasked epochs, mask search or masked epochs.

        That part spans the batches from `first` up to `last`, counted over the whole training. After each batch, this
        yields whether any replica has asked to stop.
        """
        state = self.state
        if state.step >= last:
            return
        learns = phase.name != SEARCH
        optimiser = Optimiser(self.model, self.recipe, phase, self.steps_per_epoch)
        if learns and state.step > first:
            optimiser.resume(state.optimizer, state.step - first)
        average = self._start_average() if phase.name == MASKED and self.recipe.ema else None
        clock = time.perf_counter()
        batches = self._batch_indices(state.step, last)
        for decoded in self.images.stream(batches, self._max_images, BATCHES_AHEAD, augment=self._augment):
            images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
            with self.scorer.training_step(images):
                totals = self._step(phase, decoded, images, hooks.wants_stop())
            if not math.isfinite(totals.loss):
                raise self._divergence_error(phase, totals.loss)
            self._check_search_is_paid_for(totals)
            rate = optimiser.rate if learns else None
            if learns:
                self.backward.gradients.buffer.div_(max(totals.images, 1))
                optimiser.step()
            if average is not None:
                average.update(self.model)
            state.step += 1
            state.optimizer = optimiser.state if state.step < last else {}
            seconds = time.perf_counter() - clock
            validation = Validation()
            is_last = state.step == last
            if learns and self.team.rank == 0 and (is_last or state.step % self.steps_per_epoch == 0):
                validation = hooks.validate(self.model if average is None else average.module)
            clock = time.perf_counter()  # validation does not count as training time
            added = totals._asdict() | {"seconds": seconds}
            state.record(phase.name, added, self.steps_per_epoch, rate, validation, is_last)
            if state.step == self.steps_per_epoch:  # fail after the first epoch if too many images are unreadable
                self._count_skipped()
            yield bool(totals.stops)

    def _check_search_is_paid_for(self, totals: StepTotals) -> None:
        """Raise `InputError` if a batch's search took more passes than a budget of `passes` is charged for it."""
        if self.recipe.passes and totals.passes > self._declared_passes * totals.images:
            raise InputError(
                f"strategy {self.strategy.kind} took {totals.passes / totals.images:.3g} forward passes per image to "
                f"choose its masks, but declares {self._declared_passes}, so it would overspend train.passes. Give it "
                "a method passes(self, image, patch) that returns the most that it takes."
            )

    def _count_skipped(self) -> int:
        """Return how many images could not be read in the first epoch, and raise `InputError` if that is too many."""
        points = [point for point in self.state.curve if point["step"] <= self.steps_per_epoch]
        readable = sum(point["images"] for point in points)
        tried = min(points[-1]["step"] * self.recipe.batch_size, len(self.images))
        if not readable:
            raise InputError("none of the training images could be read. Check the dataset's files.")
        check_skipped(self.images.dataset, tried - readable, tried, "training")
        return tried - readable

    def _start_average(self) -> ModelEmaV3:
        """Return a moving average of the model's weights, restored from the training state if that holds one.

        The training state is made to share the average's tensors, so that checkpoints include them.
        """
        average = ModelEmaV3(self.model, self.recipe.ema)
        if self.state.average:
            average.module.load_state_dict(self.state.average)
        self.state.average = average.module.state_dict()
        return average

    def _divergence_error(self, phase: Phase, loss: float) -> Diverged:
        masked = phase.name != UNMASKED
        key = "lr" if masked or self.recipe.unmasked_lr is None else "unmasked_lr"
        step = self.state.step + 1
        rate = self.recipe.rate(masked)
        return Diverged(f"the training loss became {loss} at step {step}. Lower train.{key} (now {rate}).")

    def _batch_indices(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield the indices of this replica's images for the batches from `start` to `stop`.

        Each index has `epoch * len(images)` added, from which the loader learns the epoch for its augmentation.
        """
        batch_size = self.recipe.batch_size
        for step in range(start, stop):
            epoch, batch = divmod(step, self.steps_per_epoch)
            if batch == 0 or step == start:
                rng = np.random.default_rng([self.seed, _ORDER_STREAM, epoch])
                order = self.images.shuffled(rng) + epoch * len(self.images)
            whole_batch = order[batch * batch_size : (batch + 1) * batch_size]
            yield whole_batch[self.team.rank :: self.team.size]

    def _batch(self, decoded: Decoded, images: torch.Tensor, epoch: int, stream: int | None) -> Batch:
        """Make the `Batch` that a strategy gets, with random generators if one of their streams is named."""
        rngs = []
        if stream is not None:
            rngs = [np.random.default_rng([self.seed, stream, epoch, index]) for index in decoded.indices]
        memory = self.state.memory[decoded.indices]
        return Batch(images, decoded.labels, self.patch, self.scorer, rngs, memory, self.images.preprocess)

    def _choose(self, strategy: Strategy, decoded: Decoded, images: torch.Tensor, epoch: int) -> Choice:
        """Let a strategy choose the masks for this replica's images of one batch."""
        batch = self._batch(decoded, images, epoch, _MASK_STREAM if strategy.masks_images else None)
        if strategy.searches:
            self.scorer.refresh()
        return Choice(strategy.checked_choice(batch), batch.memory)

    def _masks_for(self, phase: Phase, decoded: Decoded, images: torch.Tensor) -> np.ndarray:
        """Return the masks to train a batch under, as boxes [N, views, masks, 4].

        The strategy chooses them now, unless `search: frozen` had them chosen once before the epochs with masks.
        """
        state = self.state
        if phase.name == MASKED and state.picks is not None:
            return state.picks[decoded.indices].astype(np.int64)
        strategy = Plain() if phase.name == UNMASKED else self.strategy
        choice = Choice(np.zeros((0, 1, 0, 4), np.int64), state.memory[:0])
        if len(images):
            choice = self._choose(strategy, decoded, images, state.step // self.steps_per_epoch)
        if strategy.memory_size:
            self._share_rows(state.memory, decoded.indices, choice.memory)
        return choice.boxes

    def _step(self, phase: Phase, decoded: Decoded, images: torch.Tensor, stop: bool) -> StepTotals:
        """Choose one batch's masks and compute its gradients. Return its loss and counts, summed over all the replicas.

        With `search: frozen`, one pass over the images only searches for masks. In that pass, the masks are stored for
        later epochs and no gradients are computed.
        """
        state = self.state
        passes_before = self.scorer.passes
        boxes = self._masks_for(phase, decoded, images)
        unaltered = images
        if phase.name == MASKED and self.strategy.alters_images and len(images):
            epoch = state.step // self.steps_per_epoch
            images = self.strategy.checked_alteration(self._batch(decoded, images, epoch, _ALTERING_STREAM))
        counts = upload(np.array([len(images), self.scorer.passes - passes_before, stop], np.float32), self.device)
        loss = hits = torch.zeros_like(counts[0])
        if phase.name == SEARCH:
            # A replica without images does not know how many masks a view has.
            masks = int(self.team.gather(np.array([boxes.shape[2]]), self.device).max())
            if state.picks is None:
                state.picks = np.zeros((len(self.images), self.strategy.views, masks, 4), np.int32)
            self._share_rows(state.picks, decoded.indices, boxes)
        else:
            seed = np.random.default_rng([self.seed, _MODEL_STREAM, state.step, self.team.rank]).integers(2**62)
            objective = self.recipe.objective(self.strategy if phase.name == MASKED else None)
            images, boxes = objective.with_unmasked_view(unaltered, images, boxes)
            loss, hits = self.backward(images, decoded.labels, boxes, int(seed), objective)
        image_count, passes, stops = counts
        return StepTotals(*self.team.sum(torch.stack([image_count, loss, hits, passes, stops])).tolist())

    def _share_rows(self, table: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Write this replica's rows into every replica's copy of a table that has one row per training image."""
        rows = np.full((self._max_images, 1 + table[0].size), -1)
        if len(indices):
            rows[: len(indices)] = np.column_stack([indices, values.reshape(len(indices), -1)])
        rows = self.team.gather(rows, self.device).reshape(-1, rows.shape[1])
        rows = rows[rows[:, 0] >= 0]  # the others are padding
        table[rows[:, 0]] = rows[:, 1:].reshape(len(rows), *table.shape[1:])

"""The training loop. Every replica runs it on its slice of each batch.

Data order and random draws are functions of the seed and the step, never of the number of replicas or of an
interruption. So a resumed run ends with the same weights, and a checkpoint suits any number of replicas.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import safetensors.torch
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import upload
from tasks.core.errors import Diverged, InputError
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Validation
from tasks.data.augment import Augmentation
from tasks.data.loader import Decoded, Images
from tasks.data.skipping import check_skipped
from tasks.scoring.dropping import scorer_for
from tasks.training.backward import Backward
from tasks.training.base import Batch, Strategy
from tasks.training.checkpointing import Checkpointer
from tasks.training.freezing import freeze
from tasks.training.optimising import Optimiser
from tasks.training.recipe import Recipe
from tasks.training.state import TrainingState
from tasks.training.strategies import Plain
from tasks.training.supervisor import Supervisor
from tasks.training.team import Team

TRAINING_VERSION = 1  # part of every training's id: raise it whenever the loop computes something else
BATCHES_AHEAD = 4
UNMASKED, SEARCH, MASKED = "unmasked", "search", "masked"


@dataclass(frozen=True)
class Phase:
    name: str
    epochs: int
    cost: float
    """Forward passes an image, with a backward pass counted as two."""


class StepTotals(NamedTuple):
    """Sums over the team's batch. They travel as one tensor, so that a step waits for the device only once."""

    images: float
    loss: float
    hits: float
    passes: float
    stops: float
    """How many replicas have been asked to stop."""


class Choice(NamedTuple):
    boxes: np.ndarray
    """[N, views, masks, 4]"""
    memory: np.ndarray
    """The images' memory after choosing."""


class TrainingSummary(TypedDict):
    seconds: float
    search_passes: float
    """For an image in a masked epoch."""
    skipped: int
    """Images that could not be read."""


def phases(recipe: Recipe, strategy: Strategy, image: Size, patch: Size, unit: MaskUnit = PIXELS) -> list[Phase]:
    passes = strategy.views_searched(image, patch, unit)
    frozen = strategy.searches and recipe.search == "frozen"
    everything = [
        Phase(UNMASKED, recipe.unmasked_epochs, 3),
        Phase(SEARCH, int(frozen), passes),
        Phase(MASKED, recipe.epochs, 3 * strategy.views + (0 if frozen else passes)),
    ]
    return [phase for phase in everything if phase.epochs]


class Training:
    """Trains `model`, which is already on its device, in place."""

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
        self.model, self.images, self.strategy, self.recipe = model, images, strategy, recipe
        self.patch, self.seed, self.team = patch, seed, team or Team()
        self.device, mixed = next(model.parameters()).device, recipe.precision == "mixed"
        self._still_norms = freeze(model, recipe.freeze)
        if recipe.batch_norm == "frozen":
            self._still_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        self._augment = None
        if recipe.augment != "none":
            self._augment = Augmentation(recipe.augment, images.preprocess, images.size, seed)
        fill = images.preprocess.fill_value(recipe.colour(strategy))
        self.scorer = scorer_for(model, fill, recipe.drops(strategy), mixed=mixed, guard=False)
        self.steps_an_epoch = math.ceil(len(images) / recipe.batch_size)
        self.phases = phases(recipe, strategy, images.size, patch, self.scorer.unit(images.size))
        self.state = TrainingState(np.full((len(images), strategy.memory_size), -1, np.int64))
        self._most_images = math.ceil(min(recipe.batch_size, len(images)) / self.team.size)  # of a batch, here
        self.backward = Backward(self.scorer, self._most_images, self.team, mixed, smoothing=recipe.label_smoothing)

    def run(self, supervisor: Supervisor | None = None) -> bool:
        """Train from the last checkpoint to the end. False means stopped or paused, with a checkpoint saved."""
        supervisor = supervisor or Supervisor()
        self._resume(supervisor)
        state, work = self.state, sum(phase.epochs * phase.cost for phase in self.phases) * self.steps_an_epoch
        pause = math.inf if supervisor.pause_after is None else self.step_after(supervisor.pause_after)
        if state.step >= pause:
            return False
        self.model.train()
        for module in self._still_norms:
            module.eval()
        first, work_done = 0, 0.0
        with Checkpointer(supervisor.save_checkpoint, supervisor.checkpoint_seconds) as checkpoints:
            for phase in self.phases:
                last = first + phase.epochs * self.steps_an_epoch
                for asked in self._phase(phase, first, last, supervisor) if state.step < last else ():
                    stop = asked or state.step == pause
                    if self.team.rank == 0 and phase.name == UNMASKED and state.step == last:
                        supervisor.save_unmasked(self.model, state.curve)
                    supervisor.report((work_done + (state.step - first) * phase.cost) / work, state.curve)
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
        return (sum(phase.epochs for phase in self.phases[:-1]) + masked_epoch) * self.steps_an_epoch

    def _resume(self, supervisor: Supervisor) -> None:
        if (saved := supervisor.load_checkpoint()) is not None:
            self.state = TrainingState.from_bytes(saved, self.model)
        if self.state.step < (unmasked_steps := self.recipe.unmasked_epochs * self.steps_an_epoch):
            found = supervisor.load_unmasked()
            # It may reach the store while the replicas are looking.
            if self._gathered(np.array([found is not None])).all() and found is not None:
                self.model.load_state_dict(safetensors.torch.load(found[0]))
                self.state = TrainingState(self.state.memory, unmasked_steps, curve=found[1])

    def summary(self) -> TrainingSummary:
        """Of a finished training."""
        curve, epochs = self.state.curve, sum(phase.epochs for phase in self.phases)
        readable = sum(point["images"] for point in curve) // epochs
        skipped = self._skipped(readable)
        passes = sum(point["search_passes"] * point["images"] for point in curve) / readable / self.recipe.epochs
        seconds = sum(point["seconds"] for point in curve)
        return {"seconds": seconds, "search_passes": passes, "skipped": skipped}

    def example_picks(self, count: int = 6) -> tuple[np.ndarray, np.ndarray]:
        """A few fixed images [N, C, H, W] as bytes, and the boxes [N, views, masks, 4] that are now chosen for them."""
        decoded = self.images.decode(np.unique(np.linspace(0, len(self.images) - 1, count).astype(int)))
        images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
        return decoded.pixels.numpy(), self._choose(self.strategy, decoded, images, epoch=0).boxes

    def _phase(self, phase: Phase, first: int, last: int, supervisor: Supervisor) -> Iterator[bool]:
        """Take the phase's remaining steps, yielding after each whether the team has agreed to stop."""
        state, learns = self.state, phase.name != SEARCH
        optimiser = Optimiser(self.model, self.recipe, phase.name != UNMASKED, self.steps_an_epoch)
        if learns and state.step > first:
            optimiser.resume(state.optimizer, state.step - first)
        average = self._average() if phase.name == MASKED and self.recipe.ema else None
        clock, batches = time.perf_counter(), self._slices(state.step, last)
        for decoded in self.images.stream(batches, self._most_images, BATCHES_AHEAD, augment=self._augment):
            images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
            with self.scorer.training_step(images):
                totals = self._step(phase, decoded, images, supervisor.wants_stop())
            if not math.isfinite(totals.loss):
                raise self._diverged(phase, totals.loss)
            rate = optimiser.rate if learns else None
            if learns:
                self.backward.gradients.buffer.div_(max(totals.images, 1))
                optimiser.step()
            if average is not None:
                average.update(self.model)
            state.step += 1
            state.optimizer = optimiser.state if state.step < last else {}
            seconds, validation = time.perf_counter() - clock, Validation()
            if learns and self.team.rank == 0 and state.step % self.steps_an_epoch == 0:
                validation = supervisor.validate(self.model if average is None else average.module)
            clock = time.perf_counter()
            state.record(phase.name, totals._asdict() | {"seconds": seconds}, self.steps_an_epoch, rate, validation)
            if state.step == self.steps_an_epoch:
                self._skipped(sum(point["images"] for point in state.curve))
            yield bool(totals.stops)

    def _skipped(self, readable: int) -> int:
        """How many images an epoch leaves out. Raises `InputError` if that is too many."""
        if not readable:
            raise InputError("none of the training images could be read. Check the dataset's files.")
        check_skipped(self.images.dataset, len(self.images) - readable, len(self.images), "training")
        return len(self.images) - readable

    def _average(self) -> ModelEmaV3:
        """It begins at the weights that masking begins with. The state shares its tensors."""
        average = ModelEmaV3(self.model, self.recipe.ema)
        if self.state.average:
            average.module.load_state_dict(self.state.average)
        self.state.average = average.module.state_dict()
        return average

    def _diverged(self, phase: Phase, loss: float) -> Diverged:
        masked = phase.name != UNMASKED
        key = "lr" if masked or self.recipe.unmasked_lr is None else "unmasked_lr"
        step, rate = self.state.step + 1, self.recipe.rate(masked)
        return Diverged(f"the training loss became {loss} at step {step}. Lower train.{key} (now {rate}).")

    def _slices(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for step in range(start, stop):
            epoch, batch = divmod(step, self.steps_an_epoch)
            if batch == 0 or step == start:
                order = self.images.shuffled(np.random.default_rng([self.seed, 0, epoch])) + epoch * len(self.images)
            yield order[batch * self.recipe.batch_size :][: self.recipe.batch_size][self.team.rank :: self.team.size]

    def _choose(self, strategy: Strategy, decoded: Decoded, images: torch.Tensor, epoch: int) -> Choice:
        rngs = [np.random.default_rng([self.seed, 1, epoch, i]) for i in decoded.indices if strategy.masks_images]
        batch = Batch(images, decoded.labels, self.patch, self.scorer, rngs, self.state.memory[decoded.indices])
        if strategy.searches:
            self.scorer.refresh()
        return Choice(strategy.checked_choice(batch), batch.memory)

    def _step(self, phase: Phase, decoded: Decoded, images: torch.Tensor, stop: bool) -> StepTotals:
        """Search, and take the team's gradients."""
        state, passes = self.state, self.scorer.passes
        strategy = Plain() if phase.name == UNMASKED else self.strategy
        boxes, memory = np.zeros((0, 1, 0, 4), np.int64), state.memory[:0]
        chooses = phase.name != MASKED or state.picks is None
        if not chooses and state.picks is not None:
            boxes = state.picks[decoded.indices].astype(np.int64)
        elif len(images):
            boxes, memory = self._choose(strategy, decoded, images, state.step // self.steps_an_epoch)
        if chooses and strategy.memory_size:
            self._share(state.memory, decoded.indices, memory)
        counts = upload(np.array([len(images), self.scorer.passes - passes, stop], np.float32), self.device)
        loss = hits = torch.zeros_like(counts[0])
        if phase.name == SEARCH:
            masks = int(self._gathered(np.array([boxes.shape[2]])).max())
            if state.picks is None:
                state.picks = np.zeros((len(self.images), strategy.views, masks, 4), np.int32)
            self._share(state.picks, decoded.indices, boxes)
        else:
            seed = np.random.default_rng([self.seed, 2, state.step, self.team.rank]).integers(2**62)
            loss, hits = self.backward(images, decoded.labels, boxes, int(seed))
        count, searched, stops = counts
        return StepTotals(*self.team.sum(torch.stack([count, loss, hits, searched, stops])).tolist())

    def _gathered(self, values: np.ndarray) -> np.ndarray:
        """Every replica's `values`, which are of one shape, stacked."""
        slots = np.zeros((self.team.size, *values.shape), np.int64)
        slots[self.team.rank] = values
        return slots if self.team.size == 1 else self.team.sum(upload(slots, self.device)).cpu().numpy()

    def _share(self, table: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Write each replica's rows into everyone's copy of a table with one row an image."""
        rows = np.full((self._most_images, 1 + table[0].size), -1)
        if len(indices):
            rows[: len(indices)] = np.column_stack([indices, values.reshape(len(indices), -1)])
        rows = self._gathered(rows).reshape(-1, rows.shape[1])
        rows = rows[rows[:, 0] >= 0]
        table[rows[:, 0]] = rows[:, 1:].reshape(len(rows), *table.shape[1:])

"""The training loop. Every replica runs it on its slice of each batch.

Data order and random draws are functions of the seed and the step, never of the number of replicas or of an
interruption. So a resumed run ends with the same weights, and a checkpoint suits any number of replicas.
"""

import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import upload
from tasks.core.errors import InputError
from tasks.core.sizes import PIXELS, MaskUnit, Size
from tasks.core.values import Curve
from tasks.data.loader import Decoded, Images
from tasks.scoring.dropping import scorer_for
from tasks.training.backward import Backward
from tasks.training.base import Batch, Strategy
from tasks.training.checkpointing import Checkpointer
from tasks.training.recipe import Recipe
from tasks.training.state import SUMS, TrainingState
from tasks.training.strategies import Plain
from tasks.training.team import Team

TRAINING_VERSION = 1  # part of every training's id: raise it whenever the loop computes something else
STEPS_A_POINT = 200
BATCHES_AHEAD = 4
UNMASKED, SEARCH, MASKED = "unmasked", "search", "masked"


class Supervisor:
    """How a training talks to whoever runs it. This one keeps nothing and never stops it."""

    checkpoint_seconds = math.inf

    def load_checkpoint(self) -> bytes | None:
        return None

    def save_checkpoint(self, data: bytes) -> None:
        """Called on the first replica only, from a thread of its own."""

    def wants_stop(self) -> bool:
        return False

    def report(self, share_done: float, curve: Curve) -> None:
        """Called after every step."""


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
        fill = images.preprocess.fill_value(recipe.colour(strategy))
        self.scorer = scorer_for(model, fill, recipe.drops(strategy), mixed=mixed, guard=False)
        self.steps_an_epoch = math.ceil(len(images) / recipe.batch_size)
        self.phases = phases(recipe, strategy, images.size, patch, self.scorer.unit(images.size))
        self.state = TrainingState(np.full((len(images), strategy.memory_size), -1, np.int64))
        self._most_images = math.ceil(min(recipe.batch_size, len(images)) / self.team.size)  # of a batch, here
        self.backward = Backward(self.scorer, self._most_images, self.team, mixed)

    def run(self, supervisor: Supervisor | None = None) -> bool:
        """Train from the last checkpoint to the end. False means stopped on request, with a checkpoint saved."""
        supervisor = supervisor or Supervisor()
        if (saved := supervisor.load_checkpoint()) is not None:
            self.state = TrainingState.from_bytes(saved, self.model)
        state, work = self.state, sum(phase.epochs * phase.cost for phase in self.phases) * self.steps_an_epoch
        self.model.train()
        for module in self.model.modules():
            if isinstance(module, _BatchNorm) and self.recipe.batch_norm == "frozen":
                module.eval()
        first, work_done = 0, 0.0
        with Checkpointer(supervisor.save_checkpoint, supervisor.checkpoint_seconds) as checkpoints:
            for phase in self.phases:
                last = first + phase.epochs * self.steps_an_epoch
                for stop in self._phase(phase, first, last, supervisor) if state.step < last else ():
                    supervisor.report((work_done + (state.step - first) * phase.cost) / work, state.curve)
                    if self.team.rank == 0 and (stop or checkpoints.due()):
                        checkpoints.save(state.snapshot(self.model))
                    if stop:
                        return False
                work_done += (last - first) * phase.cost
                first = last
        self.model.eval()
        return True

    def summary(self) -> TrainingSummary:
        """Of a finished training."""
        curve, epochs = self.state.curve, sum(phase.epochs for phase in self.phases)
        readable = sum(point["images"] for point in curve) // epochs
        if not readable:
            raise InputError("none of the training images could be read. Check the dataset's files.")
        passes = sum(point["search_passes"] * point["images"] for point in curve) / readable / self.recipe.epochs
        seconds = sum(point["seconds"] for point in curve)
        return {"seconds": seconds, "search_passes": passes, "skipped": len(self.images) - readable}

    def example_picks(self, count: int = 6) -> tuple[np.ndarray, np.ndarray]:
        """A few fixed images [N, C, H, W] as bytes, and the boxes [N, views, masks, 4] that are now chosen for them."""
        decoded = self.images.decode(np.unique(np.linspace(0, len(self.images) - 1, count).astype(int)))
        images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
        return decoded.pixels.numpy(), self._choose(self.strategy, decoded, images, epoch=0).boxes

    def _phase(self, phase: Phase, first: int, last: int, supervisor: Supervisor) -> Iterator[bool]:
        """Take the phase's remaining steps, yielding after each whether the team has agreed to stop."""
        state = self.state
        optimizer, schedule = self.recipe.optimizer_for(self.backward.parameters, phase.epochs, self.steps_an_epoch)
        if state.step > first:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state.optimizer})
            with warnings.catch_warnings(action="ignore"):
                for _ in range(state.step - first):
                    schedule.step()
        clock = time.perf_counter()
        for decoded in self.images.stream(self._slices(state.step, last), self._most_images, BATCHES_AHEAD):
            images = self.images.preprocess.normalise(upload(decoded.pixels, self.device))
            with self.scorer.training_step(images):
                totals = self._step(phase, decoded, images, supervisor.wants_stop())
            if not math.isfinite(loss := totals.loss):
                raise InputError(
                    f"the training loss became {loss} at step {state.step + 1}. Lower train.lr (now {self.recipe.lr})."
                )
            if phase.name != SEARCH:
                self.backward.gradients.buffer.div_(max(totals.images, 1))
                optimizer.step()
                if state.step + 1 < last:
                    schedule.step()
            state.step += 1
            state.optimizer = optimizer.state_dict()["state"] if state.step < last else {}
            now = time.perf_counter()
            self._record(phase, totals, now - clock)
            clock = now
            yield bool(totals.stops)

    def _slices(self, start: int, stop: int) -> Iterator[np.ndarray]:
        for step in range(start, stop):
            epoch, batch = divmod(step, self.steps_an_epoch)
            if batch == 0 or step == start:
                order = self.images.shuffled(np.random.default_rng([self.seed, 0, epoch]))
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

    def _record(self, phase: Phase, totals: StepTotals, seconds: float) -> None:
        state, added = self.state, totals._asdict() | {"seconds": seconds}
        sums = state.sums = {key: state.sums[key] + added[key] for key in SUMS}
        if state.step % self.steps_an_epoch % STEPS_A_POINT == 0:
            images, learns = max(sums["images"], 1), phase.name != SEARCH
            state.curve.append(
                {
                    "step": state.step,
                    "epoch": state.step / self.steps_an_epoch,
                    "phase": phase.name,
                    "images": int(sums["images"]),
                    "seconds": sums["seconds"],
                    "loss": sums["loss"] / images if learns else None,
                    "accuracy": sums["hits"] / images if learns else None,
                    "search_passes": sums["passes"] / images,
                    "images_per_second": sums["images"] / sums["seconds"],
                }
            )
            state.sums = dict.fromkeys(SUMS, 0.0)

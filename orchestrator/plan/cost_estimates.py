"""Estimates the disk space that a step will take and, by timing it on a few images, how long it will run."""

from functools import cache
from typing import Any

import numpy as np
import torch

from orchestrator.console.terminal import count
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.plan.steps import Cell, EvaluationStep, TrainingStep
from tasks.core.devices import device_name
from tasks.data.loader import decoding_seconds_per_image, fits_in_pixel_cache
from tasks.data.prefetch import Workers
from tasks.evaluations import misses
from tasks.evaluations.base import Evaluation
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.scoring.fast_paths import batch_size_for
from tasks.training.backward import place_for_training
from tasks.training.loop import Training
from tasks.training.phases import Phase, phases

BYTES_PER_ROW = 40


@cache
def _keeps_misses(kind: type[Evaluation]) -> bool:
    return kind.declarations().keeps_misses


def disk_bytes(cell: Cell, step: TrainingStep | EvaluationStep) -> float:
    """Estimate the bytes stored for a training (its weights) or for an evaluation (its rows and pictures)."""
    assert cell.setup is not None and cell.setup.data is not None
    if isinstance(step, TrainingStep):
        return 4 * cell.setup.model.anatomy.parameters
    data = cell.setup_of(step).data
    images = data.eval.count if data else 0
    size = cell.setup.size
    pictures = misses.expected_bytes(images, size) if _keeps_misses(type(step.evaluation)) else 0
    return BYTES_PER_ROW * images + 8 * int(np.prod(size)) + pictures + 10_000


def _phases(cell: Cell, step: TrainingStep) -> list[Phase]:
    setup = cell.setup
    assert setup is not None and setup.data is not None and setup.data.train is not None
    return phases(step.recipe, step.strategy, setup.data.train.count, setup.size, step.patch, step.unit)


class Stopwatch:
    """Estimates how long trainings and evaluations take on one replica, by running each kind on a few images."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads
        torch.set_num_threads(threads)
        self.workers = Workers.for_device(self.device, self.threads)
        self.waits_for_decoding = False
        """Whether decoding is slower than the model in some step that was timed."""
        self._known: dict[Any, float] = {}
        self._loaded: tuple[tuple[str, str | None], LoadedModel] | None = None
        self._decoding: dict[Any, float] = {}

    def __str__(self) -> str:
        return f"one replica ({device_name(self.device)}, {count(self.threads, 'thread')})"

    def seconds(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        """Estimate the running time of a training or an evaluation, including the decoding of its images."""
        model = self._seconds_per_pass(cell, step) * (step.passes or 0)
        decoding = self._decoding_seconds(cell, step)
        self.waits_for_decoding |= decoding > model
        if self.device.type == "cpu":  # it has to do both, where a GPU works while the CPU decodes
            return model + decoding
        return max(model, decoding)

    def _seconds_per_pass(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        """Time one forward pass of a training or an evaluation.

        The time is reused for others that differ only in such settings as the seed, learning rate or number of epochs.
        """
        if isinstance(step, TrainingStep):
            key: Any = (
                cell.model_key,
                step.strategy.kind,
                step.recipe.precision,
                step.recipe.search,
                step.recipe.freeze,
                step.unit,
                step.recipe.unmasked_epochs,
            )
            if key not in self._known:
                self._known[key] = self._training(cell, step)
        else:
            key = cell.model_key, step.evaluation.kind, step.evaluation.timing_key()
            if key not in self._known:
                if self._loaded is None or self._loaded[0] != (cell.model_key, step.dataset):
                    self._loaded = (cell.model_key, step.dataset), load_untrained(cell, self.device, step.dataset)
                self._known[key] = self._evaluation(self._loaded[1], step)
        return self._known[key]

    def slowest_decoding(self) -> float | None:
        """Return how many images per second were decoded from the slowest data set, or None if none was timed."""
        return 1 / max(self._decoding.values()) if self._decoding else None

    def _decoding_seconds(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        setup = cell.setup if isinstance(step, TrainingStep) else cell.setup_of(step)
        assert setup is not None and setup.data is not None
        selection = setup.data.train if isinstance(step, TrainingStep) else setup.data.eval
        assert selection is not None
        key = selection.fingerprint, setup.size, setup.preprocess
        if key not in self._decoding:
            images = setup.images(setup.dataset.source(download=True), selection, selection.index, self.workers)
            self._decoding[key] = decoding_seconds_per_image(images)
        if isinstance(step, EvaluationStep):  # a cell's evaluations share each decoded image
            rounds = 1 / sum(other.dataset == step.dataset and not other.not_applicable for other in cell.evaluations)
        elif fits_in_pixel_cache(selection.count, setup.size) and step.recipe.augment == "none":
            rounds = 1
        else:
            rounds = sum(phase.epochs for phase in _phases(cell, step))
        return self._decoding[key] * selection.count * rounds

    def _sample(self, size: tuple[int, int]) -> int:
        return max(batch_size_for(torch.empty(0, 3, *size, device=self.device)) // 2, 2)

    def _training(self, cell: Cell, step: TrainingStep) -> float:
        setup = cell.setup
        assert setup is not None and setup.data is not None and setup.data.train is not None
        batch = min(step.recipe.batch_size, self._sample(setup.size) * 2, setup.data.train.count)
        index = setup.data.train.index.slice(0, batch)  # type: ignore[union-attr]
        images = setup.images(setup.dataset.source(download=True), setup.data.train, index, keep=True)
        short = {"epochs": 3, "passes": None, "unmasked_epochs": 3, "batch_size": batch, "lr": 1e-9}
        recipe = step.recipe.model_copy(update=short)
        model = place_for_training(setup.model.build(setup.outputs), self.device, setup.model.supports_channels_last)
        training = Training(model, images, step.strategy, recipe, step.patch, cell.seed)
        training.run()
        fastest: dict[str, float] = {}
        for point in training.state.curve:
            fastest[point["phase"]] = min(point["seconds"] / batch, fastest.get(point["phase"], np.inf))
        real = _phases(cell, step)
        seconds_per_image = sum(fastest[phase.name] * phase.epochs for phase in real)
        return seconds_per_image / sum(phase.cost * phase.epochs for phase in real)

    def _evaluation(self, loaded: LoadedModel, step: EvaluationStep) -> float:
        images = min(self._sample(loaded.setup.size), len(loaded.images))
        chunk = Chunk(loaded, loaded.images.decode(np.arange(images)))
        return step.evaluation.seconds_a_pass(chunk)

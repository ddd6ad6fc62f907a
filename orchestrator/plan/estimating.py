"""What a plan will cost in disk and, from a short timed probe, in time."""

from functools import cache
from typing import Any

import numpy as np
import torch

from orchestrator.plan.loading import load_untrained
from orchestrator.plan.steps import Cell, EvaluationStep, TrainingStep
from tasks.core.devices import device_name
from tasks.data.loader import is_kept, seconds_an_image
from tasks.data.prefetch import Workers
from tasks.evaluations import misses
from tasks.evaluations.base import Evaluation
from tasks.evaluations.loaded import Chunk, LoadedModel
from tasks.scoring.fast_paths import batch_size_for
from tasks.training.backward import placed_for_training
from tasks.training.loop import Training, phases

BYTES_A_ROW = 40


@cache
def _keeps_misses(kind: type[Evaluation]) -> bool:
    return kind.declarations().keeps_misses


def disk_bytes(cell: Cell, step: TrainingStep | EvaluationStep) -> float:
    assert cell.setup is not None and cell.setup.data is not None
    if isinstance(step, TrainingStep):
        return 4 * cell.setup.model.anatomy.parameters
    images, size = cell.setup.data.eval.count, cell.setup.size
    pictures = misses.expected_bytes(images, size) if _keeps_misses(type(step.evaluation)) else 0
    return BYTES_A_ROW * images + 8 * int(np.prod(size)) + pictures + 10_000


class Stopwatch:
    """Times a few images of each distinct step."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads = device, threads
        torch.set_num_threads(threads)
        self.workers = Workers.for_device(self.device, self.threads)
        self.waits_for_decoding = False
        """Whether decoding is slower than the model in some step that was timed."""
        self._known: dict[Any, float] = {}
        self._loaded: tuple[str, LoadedModel] | None = None
        self._decoding: dict[Any, float] = {}

    def __str__(self) -> str:
        return f"one replica ({device_name(self.device)}, {self.threads} thread{'s' * (self.threads > 1)})"

    def seconds(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        """Seconds a pass are measured once for steps that differ only in their level, seed, rate or length."""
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
                if self._loaded is None or self._loaded[0] != cell.model_key:
                    self._loaded = cell.model_key, load_untrained(cell, self.device)
                self._known[key] = self._evaluation(self._loaded[1], step)
        model, decoding = self._known[key] * (step.passes or 0), self._decoding_seconds(cell, step)
        self.waits_for_decoding |= decoding > model
        return model + decoding if self.device.type == "cpu" else max(model, decoding)  # a CPU does both

    def slowest_decoding(self) -> float | None:
        """Images a second, for the slowest data set that was timed."""
        return 1 / max(self._decoding.values()) if self._decoding else None

    def _decoding_seconds(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        setup = cell.setup
        assert setup is not None and setup.data is not None
        selection = setup.data.train if isinstance(step, TrainingStep) else setup.data.eval
        assert selection is not None
        key = selection.fingerprint, setup.size, setup.preprocess
        if key not in self._decoding:
            images = setup.images(setup.dataset.source(download=True), selection, selection.index, self.workers)
            self._decoding[key] = seconds_an_image(images)
        if isinstance(step, EvaluationStep):  # a cell's evaluations share each decoded image
            rounds = 1 / sum(other.id is not None for other in cell.evaluations)
        elif is_kept(selection.count, setup.size) and step.recipe.augment == "none":
            rounds = 1
        else:
            rounds = sum(
                phase.epochs for phase in phases(step.recipe, step.strategy, setup.size, step.patch, step.unit)
            )
        return self._decoding[key] * selection.count * rounds

    def _sample(self, size: tuple[int, int]) -> int:
        return max(batch_size_for(torch.empty(0, 3, *size, device=self.device)) // 2, 2)

    def _training(self, cell: Cell, step: TrainingStep) -> float:
        setup = cell.setup
        assert setup is not None and setup.data is not None and setup.data.train is not None
        batch = min(step.recipe.batch_size, self._sample(setup.size) * 2, setup.data.train.count)
        index = setup.data.train.index.slice(0, batch)  # type: ignore[union-attr]
        images = setup.images(setup.dataset.source(download=True), setup.data.train, index, keep=True)
        recipe = step.recipe.model_copy(update={"epochs": 3, "unmasked_epochs": 3, "batch_size": batch, "lr": 1e-9})
        model = placed_for_training(setup.model.build(setup.outputs), self.device, setup.model.bears_channels_last)
        training = Training(model, images, step.strategy, recipe, step.patch, cell.seed)
        training.run()
        fastest: dict[str, float] = {}
        for point in training.state.curve:
            fastest[point["phase"]] = min(point["seconds"] / batch, fastest.get(point["phase"], np.inf))
        real = phases(step.recipe, step.strategy, setup.size, step.patch, step.unit)
        return sum(fastest[p.name] * p.epochs for p in real) / sum(p.cost * p.epochs for p in real)

    def _evaluation(self, loaded: LoadedModel, step: EvaluationStep) -> float:
        chunk = Chunk(loaded, loaded.images.decode(np.arange(min(self._sample(loaded.setup.size), len(loaded.images)))))
        return step.evaluation.seconds_a_pass(chunk)

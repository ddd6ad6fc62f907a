"""What a plan will cost in disk and, from a short timed probe, in time."""

from functools import partial
from typing import Any

import numpy as np
import torch

from orchestrator.cluster.session import allotted_cpus
from orchestrator.cluster.sizing import Node, choose_shape
from orchestrator.planning import Cell, EvaluationStep, Plan, TrainingStep
from tasks.data.loader import is_kept, seconds_an_image
from tasks.data.prefetch import Workers
from tasks.devices import best_device, device_name, take_gpu
from tasks.evaluations.base import Bench, Chunk
from tasks.scoring.tuning import batch_size_for
from tasks.training.backward import placed_for_training
from tasks.training.loop import Training, phases

BYTES_A_ROW = 40


def disk_bytes(cell: Cell, step: TrainingStep | EvaluationStep) -> float:
    assert cell.subject is not None and cell.subject.data is not None
    if isinstance(step, TrainingStep):
        return 4 * cell.subject.model.anatomy.parameters
    return BYTES_A_ROW * cell.subject.data.eval.count + 8 * int(np.prod(cell.subject.size)) + 10_000


def local_bench(cell: Cell, device: torch.device) -> Bench:
    """The cell's model as it stands before any training, without Ray or a store."""
    subject = cell.subject
    assert subject is not None and subject.data is not None
    source = subject.dataset.source(download=True)
    training = subject.separate_training
    return Bench(
        subject.model.build(subject.outputs, cell.seed).to(device),
        subject,
        subject.images(source, subject.data.eval, subject.data.eval.index),
        cell.seed,
        partial(subject.images, source, training, training.index) if training else None,
        {name: info for step in cell.evaluations for name, info in step.helpers.items()},
    )


class Stopwatch:
    """Times a few images of each distinct step, with the threads that a local replica would get."""

    def __init__(self, plan: Plan) -> None:
        here = Node("here", allotted_cpus(), torch.cuda.device_count())
        wanted, batches = plan.grid.resources, [cell.training.recipe.batch_size for cell in plan.cells if cell.training]
        shape = choose_shape(wanted, [here], len(plan.cells), min(batches, default=None))
        self.threads, self.device = shape.cpus, torch.device("cpu")
        if wanted.gpus_per_replica != 0:
            self.device = take_gpu(0, shape.gpus) if here.gpus else best_device()
        torch.set_num_threads(self.threads)
        self.workers = Workers.for_device(self.device, self.threads)
        self.waits_for_decoding = False
        """Whether decoding is slower than the model in some step that was timed."""
        self._known: dict[Any, float] = {}
        self._bench: tuple[str, Bench] | None = None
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
                step.recipe.unmasked_epochs,
            )
            if key not in self._known:
                self._known[key] = self._training(cell, step)
        else:
            key = (
                cell.model_key,
                step.evaluation.kind,
                step.evaluation.precision,
                step.columns.get("masks"),
                step.columns.get("exhaustive"),
            )
            if key not in self._known:
                if self._bench is None or self._bench[0] != cell.model_key:
                    self._bench = cell.model_key, local_bench(cell, self.device)
                self._known[key] = self._evaluation(self._bench[1], step)
        model, decoding = self._known[key] * (step.passes or 0), self._decoding_seconds(cell, step)
        self.waits_for_decoding |= decoding > model
        return model + decoding if self.device.type == "cpu" else max(model, decoding)  # a CPU does both

    def slowest_decoding(self) -> float | None:
        """Images a second, for the slowest data set that was timed."""
        return 1 / max(self._decoding.values()) if self._decoding else None

    def _decoding_seconds(self, cell: Cell, step: TrainingStep | EvaluationStep) -> float:
        subject = cell.subject
        assert subject is not None and subject.data is not None
        selection = subject.data.train if isinstance(step, TrainingStep) else subject.data.eval
        assert selection is not None
        key = selection.fingerprint, subject.size, subject.preprocess
        if key not in self._decoding:
            images = subject.images(subject.dataset.source(download=True), selection, selection.index, self.workers)
            self._decoding[key] = seconds_an_image(images)
        if isinstance(step, EvaluationStep):  # a cell's evaluations share each decoded image
            rounds = 1 / sum(other.id is not None for other in cell.evaluations)
        elif is_kept(selection.count, subject.size):
            rounds = 1
        else:
            rounds = sum(phase.epochs for phase in phases(step.recipe, step.strategy, subject.size, step.patch))
        return self._decoding[key] * selection.count * rounds

    def _sample(self, size: tuple[int, int]) -> int:
        return max(batch_size_for(torch.empty(0, 3, *size, device=self.device)) // 2, 2)

    def _training(self, cell: Cell, step: TrainingStep) -> float:
        subject = cell.subject
        assert subject is not None and subject.data is not None and subject.data.train is not None
        batch = min(step.recipe.batch_size, self._sample(subject.size) * 2, subject.data.train.count)
        index = subject.data.train.index.slice(0, batch)  # type: ignore[union-attr]
        images = subject.images(subject.dataset.source(download=True), subject.data.train, index, keep=True)
        recipe = step.recipe.model_copy(update={"epochs": 3, "unmasked_epochs": 3, "batch_size": batch, "lr": 1e-9})
        from_timm = subject.model.architecture.code is None
        model = placed_for_training(subject.model.build(subject.outputs), self.device, from_timm)
        training = Training(model, images, step.strategy, recipe, step.patch, cell.seed)
        training.run()
        fastest: dict[str, float] = {}
        for point in training.state.curve:
            fastest[point["phase"]] = min(point["seconds"] / batch, fastest.get(point["phase"], np.inf))
        real = phases(step.recipe, step.strategy, subject.size, step.patch)
        return sum(fastest[p.name] * p.epochs for p in real) / sum(p.cost * p.epochs for p in real)

    def _evaluation(self, bench: Bench, step: EvaluationStep) -> float:
        chunk = Chunk(bench, bench.images.decode(np.arange(min(self._sample(bench.subject.size), len(bench.images)))))
        return step.evaluation.seconds_a_pass(chunk)

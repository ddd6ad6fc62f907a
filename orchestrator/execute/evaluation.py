"""Runs a cell's evaluations on one replica: saves each chunk's results, and then joins them into finished steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import safetensors.torch
from torch import nn

from orchestrator.execute.chunk_board import ChunkNumbers, TakenChunk
from orchestrator.execute.messages import Failure, Failures, StopRequested
from orchestrator.execute.open_cell import OpenCell
from orchestrator.plan.loaded_cells import load_for_evaluation
from orchestrator.store import layout
from orchestrator.store.claims import Claim
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import Manifest, StepResult
from tasks.core.arrays import Arrays, from_npz, npz
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of
from tasks.core.memory import free_unused_memory
from tasks.data.skip_limit import check_skipped
from tasks.evaluations.base import EvidencedFailure
from tasks.evaluations.chance_guard import refuse_chance
from tasks.evaluations.draws import draw_ahead, draws_to_make_ahead
from tasks.evaluations.loaded_model import Chunk, LoadedModel
from tasks.evaluations.tally import Part, chunk_count, chunks, run_chunk, tally
from tasks.models.probe import probe_logits
from tasks.scoring.audit import AuditFailed
from tasks.scoring.fast_paths import Techniques

log = logging.getLogger(__name__)
COMPILE_FROM_PASSES = 2e6  # on a GPU, below this torch.compile costs more than it can save
CHUNKS_AHEAD = 3


class CellEvaluations:
    """Runs one cell's evaluations on a replica, and saves their results to the store.

    There are three stages. The cell's first replica calls `prepare`, for any computation that is needed only once. Then
    all its replicas call `evaluate`, which runs on chunks of the images. Last, the first replica calls `finish`, which
    joins the chunks' results. Each stage returns the evaluations that failed.
    """

    def __init__(self, cell: OpenCell) -> None:
        self.cell = cell
        self.store = cell.store
        self._steps = {step.id: step for step in cell.planned.evaluations if step.id}
        self._loaded: dict[str | None, LoadedModel] = {}
        """The model with its own data set's images, under None, and with those of any others, by name."""
        self._loaded_weights: str | None = None

    def close(self) -> None:
        """Free the cell's model before the next cell builds its own."""
        if self._loaded:
            self._loaded = {}
            free_unused_memory(self.cell.resources.device)

    def _trained(self) -> Manifest | None:
        """Return the manifest of the cell's finished training, or None if there is none.

        Raise `InputError` if another run has replaced the trained weights since this replica loaded them.
        """
        training = self.cell.planned.training
        trained = self.store.manifest(training.id) if training and training.id else None
        if self._loaded and self._loaded_weights != (trained and trained.weights):
            raise InputError("another run has trained this cell again in the meantime. Run the same command again.")
        return trained

    def _weights(self) -> str | None:
        """Return the hash of the cell's trained weights, or None if the cell has no finished training."""
        trained = self._trained()
        return trained.weights if trained else None

    def _shared(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays that are stored under `key`, calling `compute` and storing its result if there are none.

        A lock makes sure that arrays which many cells need are computed by only one replica.
        """
        name = layout.shared_arrays(digest_of(key))
        saved = self.cell.saved(name)
        if saved is not None:
            return from_npz(saved)
        claim = Claim(self.store.files, [name])
        while not claim.try_acquire():
            self.cell.check_in()
        try:
            saved = self.cell.saved(name)  # whoever held the claim may have computed them
            if saved is None:
                saved = npz(compute())
                self.store.files.write_sealed(name, saved)
        finally:
            claim.release()
        return from_npz(saved)

    def _model(self) -> nn.Module:
        setup = self.cell.setup
        if self.cell.planned.training is None:
            return self.cell.starting_model()
        trained = self._trained()
        if trained is None:
            raise InputError("the trained weights have gone from the store. Run the same command again.")
        model = setup.model.architecture.create(setup.outputs)
        model.load_state_dict(safetensors.torch.load(self.store.read(trained, layout.WEIGHTS)))
        self._loaded_weights = trained.weights
        return model

    def loaded(self, dataset: str | None = None) -> LoadedModel:
        """Return the cell's model on its device, with its own evaluation images or those of another data set.

        The model is loaded at the first call.
        """
        if dataset not in self._loaded:
            cell = self.cell
            device = cell.resources.device
            passes = sum(step.passes or 0 for step in self._steps.values()) / cell.resources.team.size
            may_compile = device.type == "cuda" and passes >= COMPILE_FROM_PASSES
            model = next(iter(self._loaded.values())).model if self._loaded else self._model().to(device)
            self._loaded[dataset] = replace(
                load_for_evaluation(cell.planned, cell.setup.on(dataset), model, partial(cell.images, dataset=dataset)),
                shared=self._shared,
                pulse=cell.check_in,
                techniques=Techniques(compile=None if may_compile else False),
            )
        return self._loaded[dataset]

    def _loaded_for(self, step: str) -> LoadedModel:
        return self.loaded(self._steps[step].dataset)

    @contextmanager
    def _isolated(self, step: str, unfinished: list[str], failures: Failures) -> Iterator[None]:
        """Catch an error in one evaluation and add it to `failures`, so that the cell's other evaluations continue."""
        try:
            yield
        except StopRequested:
            raise
        except Exception as error:
            log.exception("%s failed", self._steps[step].title)
            failure = Failure.of(error)
            failures[step] = replace(failure, cause=f"{self._steps[step].title}: {failure.cause}")
            if isinstance(error, EvidencedFailure) and error.unsound_rule:
                self.store.files.write(layout.unsound_rule(error.unsound_rule), failures[step].cause.encode())
            if not isinstance(error, AuditFailed):
                return
            # The chunks that passed their own audit are suspect too, and so are those made from the same views.
            for suspect in self._sharing_with(step, unfinished):
                self.store.files.write(layout.suspect_mark(suspect), b"")
                self.store.files.delete(layout.work_folder(suspect))
                failures.setdefault(suspect, failures[step])

    def _sharing_with(self, step: str, unfinished: list[str]) -> list[str]:
        """Return the ids of the evaluations that may share predictions on masked images with the evaluation `step`.

        The result includes `step` itself. The others are taken from `unfinished`.
        """
        sharing = [other for other in unfinished if self._steps[other].evaluation.shares_views]
        return sharing if step in sharing else [step]

    def _prepared(self, step: str, weights: str | None) -> Arrays:
        saved = self.cell.saved(layout.prepared(step, weights))
        if saved is not None:
            return from_npz(saved)
        prepared = self._steps[step].evaluation.prepare(self._loaded_for(step))
        if prepared:
            self.store.files.write_sealed(layout.prepared(step, weights), npz(prepared))
        return prepared

    def prepare(self, ids: list[str]) -> Failures:
        """Run each evaluation's one-off computation, such as optimising a patch, and save the resulting arrays.

        Returns the failures by evaluation id. If the cell has no training and an evaluation needs labels, the model is
        first tried on a sample of images. `InputError` is raised if it does no better than chance.
        """
        failures: Failures = {}
        self.cell.share = 0.0
        weights = self._weights()
        if self.cell.planned.training is None and any(self._steps[step].evaluation.needs_labels for step in ids):
            refuse_chance(self.loaded())
        for step in ids:
            with self._isolated(step, ids, failures):
                self._prepared(step, weights)
        return failures

    def _run(self, step: str, weights: str | None, number: int, chunk: Chunk, prepared: Arrays) -> Part:
        part = run_chunk(self._steps[step].evaluation, chunk, prepared, with_examples=number < 2)
        self.store.files.write_sealed(layout.chunk(step, weights, number), part.to_bytes())
        return part

    def _chunks_ahead(self, contested: bool) -> int:
        """Return how many chunks of images to decode in advance, while the model works on the current chunk.

        `contested` says that other replicas are evaluating the same images. A chunk must be reserved before it is
        decoded, which keeps it from them, so the number is then only 1 on a GPU and 0 on a CPU.
        """
        if not contested:
            return CHUNKS_AHEAD
        return 0 if self.cell.resources.device.type == "cpu" else 1

    def evaluate(self, ids: list[str], next_number: Callable[[], int], contested: bool = False) -> Failures:
        """Run the evaluations in `ids` on chunks of images, save each chunk's results, and return the failures by id.

        `next_number` is called for the number of each chunk to do, until it returns one past the last chunk. The chunks
        of the cell's own data set come first, and then those of each other one. `contested` says that other replicas
        may be taking chunks too.
        """
        failures: Failures = {}
        counts = {name: chunk_count(self._image_count(name)) for name in (None, *self.cell.setup.elsewhere)}
        numbers = ChunkNumbers(next_number, sum(counts.values()))
        for dataset, count in counts.items():
            steps = [step for step in ids if self._steps[step].dataset == dataset]
            taken = numbers.next_run(count)
            if steps:
                self._evaluate_on(self.loaded(dataset), steps, taken, contested, failures)
        return failures

    def _evaluate_on(
        self, loaded: LoadedModel, ids: list[str], offered: Iterator[TakenChunk], contested: bool, failures: Failures
    ) -> None:
        """Run evaluations of one data set on the chunks that this replica gets, and add to `failures`."""
        cell = self.cell
        weights = self._weights()
        prepared = {step: self._prepared(step, weights) for step in ids}
        saved = {step: set(self.store.files.names(layout.chunk_folder(step, weights))) for step in ids}
        runs = chunks(len(loaded.images))
        taken: list[TakenChunk] = []

        def wanted() -> Iterator[np.ndarray]:
            while not failures.keys() >= set(ids) and (found := next(offered, None)):
                if any(str(found.number) not in saved[step] for step in ids):
                    taken.append(found)
                    yield runs[found.number]

        draws = draws_to_make_ahead(self._steps[step].evaluation.cell_draws_ahead(cell.setup.size) for step in ids)
        ahead = self._chunks_ahead(contested)
        for decoded in loaded.images.stream(wanted(), len(runs[0]), ahead, partial(draw_ahead, loaded.seed, draws)):
            number, share = taken.pop(0)
            chunk = Chunk(loaded, decoded)
            for step in ids:
                cell.check_in()
                if step not in failures and str(number) not in saved[step]:
                    with self._isolated(step, ids, failures):
                        self._run(step, weights, number, chunk, prepared[step])
            cell.share = share

    def _image_count(self, dataset: str | None) -> int:
        data = self.cell.setup.on(dataset).data
        assert data is not None
        return data.eval.count

    def _parts(self, step: str, weights: str | None, prepared: Arrays) -> Iterator[Part]:
        """Yield the saved results for each chunk of images in order, redoing any that a dead replica lost."""
        for number, run in enumerate(chunks(self._image_count(self._steps[step].dataset))):
            saved = self.cell.saved(layout.chunk(step, weights, number))
            part = None if saved is None else Part.from_bytes(saved)
            if part and (part.rows is None or self._steps[step].evaluation.newest_column in part.rows.column_names):
                yield part
            else:
                loaded = self._loaded_for(step)
                yield self._run(step, weights, number, Chunk(loaded, loaded.images.decode(run)), prepared)

    def finish(self, ids: list[str]) -> Failures:
        """Join each evaluation's results over all chunks of images, compute its metrics, and store it as finished."""
        failures: Failures = {}
        weights = self._weights()
        for number, step in enumerate(ids):
            if step not in failures:
                with self._isolated(step, ids[number:], failures):
                    self._commit(step, weights)
        return failures

    def _commit(self, step: str, weights: str | None) -> None:
        planned = self._steps[step]
        prepared = self._prepared(step, weights)
        assert planned.identity is not None
        result = tally(planned.evaluation, self._parts(step, weights, prepared), prepared)
        tables = {layout.ROWS: parquet_bytes(result.rows), layout.SCORES: parquet_bytes(result.scores)}
        images = self._image_count(planned.dataset)
        skipped = images - result.readable
        check_skipped(self.cell.setup.on(planned.dataset).dataset, skipped, images, "evaluation")
        summary = StepResult(metrics=result.metrics, skipped=skipped, seconds=result.seconds)
        if self.cell.setup.model.architecture.backend.runs_users_code and planned.record().defence:
            summary["probe"] = probe_logits(self.loaded().model, self.cell.setup.size)
        self.store.commit(planned.identity, result.files | tables, summary, self.cell.provenance(), weights)

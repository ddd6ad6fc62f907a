"""What one replica does for a cell: the science on one side, the store on the other, and no Ray."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch

from orchestrator.planning import Cell, EvaluationStep, Plan
from orchestrator.provenance import software
from orchestrator.redaction import redact
from orchestrator.store.claims import Claim
from orchestrator.store.files import Damaged
from orchestrator.store.steps import WEIGHTS, Manifest, Store, parquet_bytes, parquet_table
from orchestrator.sweep_map import finished_steps
from tasks.activity import mark_activity
from tasks.cache import digest_of
from tasks.data.dataset import Selection
from tasks.data.loader import Images
from tasks.data.prefetch import Workers
from tasks.data.source import Source
from tasks.devices import device_name
from tasks.errors import InputError
from tasks.evaluations.base import Arrays, Bench, Chunk
from tasks.evaluations.draws import draw_ahead, worth_drawing_ahead
from tasks.evaluations.tally import Part, chunks, run_chunk, tally
from tasks.memory import give_back
from tasks.pictures import contact_sheet, from_npz, npz, picked_views
from tasks.scoring.audit import AuditFailed
from tasks.scoring.tuning import Techniques
from tasks.training.backward import placed_for_training
from tasks.training.loop import Supervisor, Training
from tasks.training.state import weights_bytes
from tasks.training.team import Team

log = logging.getLogger(__name__)
COMPILE_FROM_PASSES = 2e6  # on a GPU, below this torch.compile costs more than it can save
CHUNKS_AHEAD = 3
Failures = dict[str, tuple[str, dict[str, bytes]]]


class Stopped(Exception):
    """The run was asked to stop, and what could be saved has been."""


def describe_failure(error: BaseException) -> tuple[str, dict[str, bytes]]:
    """The cause in one line, and files to keep beside it."""
    if isinstance(error, InputError):
        return redact(error), getattr(error, "files", {})
    trace = redact("".join(traceback.format_exception(error)))
    return redact(f"{type(error).__name__}: {error}").splitlines()[0][:500], {"traceback.txt": trace.encode()}


def save_indexes(store: Store, plan: Plan) -> None:
    """The launcher indexes each data set once, and replicas read that index from the store."""
    infos = {id(cell.subject.data): cell.subject.data for cell in plan.cells if cell.subject and cell.subject.data}
    for selection in [selection for data in infos.values() for selection in (data.eval, data.train) if selection]:
        name, saved = f"indexes/{selection.fingerprint}", None
        with suppress(Damaged):
            saved = store.files.read_sealed(name)
        # Two copies of one data set share a fingerprint even if macOS has respelled the accents in one's names.
        if saved != (data := parquet_bytes(selection.index)):
            store.files.write_sealed(name, data)


@dataclass
class Seat:
    """A replica's lasting circumstances."""

    device: torch.device
    team: Team = field(default_factory=Team)
    threads: int = 1
    checkpoint_seconds: float = 300
    sources: dict[str, Source] = field(default_factory=dict)
    """The last data set that was opened, which the next cell is likely to want."""


class CellWork(Supervisor):
    """Every replica calls `train` and `evaluate`; only the first calls `survey`, `prepare` and `finish`."""

    def __init__(self, cell: Cell, store: Store, seat: Seat) -> None:
        assert cell.subject is not None and cell.subject.data is not None
        self.cell, self.store, self.seat = cell, store, seat
        self.subject, self.data = cell.subject, cell.subject.data
        self.checkpoint_seconds = seat.checkpoint_seconds
        self.stopping = False
        self.share = 0.0
        self.curve: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self._bench: Bench | None = None
        self._bench_weights: str | None = None
        self._steps = {step.id: step for step in cell.evaluations if step.id}

    def _saved(self, name: str) -> bytes | None:
        try:
            return self.store.files.read_sealed(name)
        except Damaged as error:
            self.notes.append(f"{error}, so that part of the work is redone.")
            return None

    def _images(self, selection: Selection, keep: bool = False) -> Images:
        key = self.subject.dataset.kind + self.subject.dataset.model_dump_json()
        if key not in self.seat.sources:
            self.seat.sources = {key: self.subject.dataset.source(download=True)}
        index = self.store.files.read_sealed(f"indexes/{selection.fingerprint}")
        if index is None:
            raise InputError("the dataset's index has gone from the store. Run the same command again.")
        workers = Workers.for_device(self.seat.device, self.seat.threads)
        return self.subject.images(self.seat.sources[key], selection, parquet_table(index), workers, keep)

    def _provenance(self) -> dict[str, Any]:
        seat, when = self.seat, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        machine = {"device": device_name(seat.device), "replicas": seat.team.size, "threads": seat.threads}
        return software() | machine | {"finished": when, "cell": self.cell.label, "model": self.cell.record().facts}

    def _trained(self) -> Manifest | None:
        """Rows are filed under these weights, so they must be the ones that the bench has loaded."""
        trained = self.store.manifest(self.cell.training.id) if self.cell.training and self.cell.training.id else None
        if self._bench is not None and self._bench_weights != (trained and trained.weights):
            raise InputError("another run has trained this cell again in the meantime. Run the same command again.")
        return trained

    def survey(self) -> list[str]:
        """The ids of the steps still to do. The weights are read here, so that damaged ones are trained again."""
        record = self.cell.record()
        done = finished_steps(record, self.store.manifests(set(record.step_ids)))
        missing = [step for step in record.step_ids if step not in done]
        if missing and record.training in done:
            try:
                self.store.read(done[record.training], WEIGHTS)
            except Damaged as error:
                self.notes.append(str(error))
                return record.step_ids
        return missing

    def close(self) -> None:
        """Free the cell's model before the next cell builds its own."""
        had_model, self._bench = self._bench is not None, None
        if had_model:
            give_back(self.seat.device)

    # Training

    def load_checkpoint(self) -> bytes | None:
        assert self.cell.training is not None
        return self._saved(f"work/{self.cell.training.id}/checkpoint")

    def save_checkpoint(self, data: bytes) -> None:
        assert self.cell.training is not None
        self.store.files.write_sealed(f"work/{self.cell.training.id}/checkpoint", data)

    def wants_stop(self) -> bool:
        return self.stopping

    def report(self, share_done: float, curve: list[dict[str, Any]]) -> None:
        mark_activity()
        self.share, self.curve = share_done, curve

    def train(self) -> None:
        self._train()
        give_back(self.seat.device)

    def _train(self) -> None:
        step, subject = self.cell.training, self.subject
        assert step is not None and step.identity is not None and self.data.train is not None
        from_timm = subject.model.architecture.code is None  # a user's own model may not bear channels-last
        model = placed_for_training(subject.model.build(subject.outputs, self.cell.seed), self.seat.device, from_timm)
        images = self._images(self.data.train, keep=True)
        training = Training(model, images, step.strategy, step.recipe, step.patch, self.cell.seed, self.seat.team)
        if not training.run(self):
            raise Stopped
        self.curve = curve = training.state.curve
        if self.seat.team.rank == 0:
            examples, boxes = training.example_picks()
            files = {
                WEIGHTS: weights_bytes(model),
                "curves.parquet": parquet_bytes(pa.Table.from_pylist(curve)),
                "picks.npz": npz({"images": examples, "boxes": boxes}),
                "picks.png": contact_sheet(picked_views(examples, boxes)),
            }
            self.store.commit(step.identity, files, training.summary(), self._provenance())

    # Evaluation

    def pulse(self) -> None:
        mark_activity()
        if self.stopping:
            raise Stopped

    def _shared(self, key: Any, compute: Callable[[], Arrays]) -> Arrays:
        name = f"shared/{digest_of(key)}"
        if (saved := self._saved(name)) is None:
            claim = Claim(self.store.files, [name])
            while claim.try_take():
                self.pulse()
            try:
                if (saved := self._saved(name)) is None:
                    self.store.files.write_sealed(name, saved := npz(compute()))
            finally:
                claim.release()
        return from_npz(saved)

    def bench(self) -> Bench:
        if self._bench is None:
            subject, steps = self.subject, self._steps.values()
            if self.cell.training is None:
                model = subject.model.build(subject.outputs, self.cell.seed)
            elif trained := self._trained():
                model = subject.model.architecture.create(subject.outputs)
                model.load_state_dict(safetensors.torch.load(self.store.read(trained, WEIGHTS)))
                self._bench_weights = trained.weights
            else:
                raise InputError("the trained weights have gone from the store. Run the same command again.")
            passes = sum(step.passes or 0 for step in steps) / self.seat.team.size
            self._bench = Bench(
                model.to(self.seat.device),
                subject,
                self._images(self.data.eval),
                self.cell.seed,
                partial(self._images, subject.separate_training) if subject.separate_training else None,
                {name: info for step in steps for name, info in step.helpers.items()},
                self._shared,
                self.pulse,
                Techniques(
                    compile=None if self.seat.device.type == "cuda" and passes >= COMPILE_FROM_PASSES else False
                ),
            )
        return self._bench

    def _folders(self, ids: list[str]) -> dict[str, str]:
        """Chunks are filed under their weights, so that those of an earlier training are never mixed in."""
        trained = self._trained()
        return {step: f"work/{step}/{trained.weights if trained else 'given'}" for step in ids}

    @contextmanager
    def _alone(self, step: str, failures: Failures) -> Iterator[None]:
        """One evaluation's failure spares the others."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            log.exception("%s failed", self._steps[step].title)
            if isinstance(error, AuditFailed):  # the chunks that passed their own audit are suspect too
                self.store.files.delete(f"work/{step}")
            cause, files = describe_failure(error)
            failures[step] = f"{self._steps[step].title}: {cause}", files

    def _prepared(self, step: str, folder: str) -> Arrays:
        if (saved := self._saved(f"{folder}/prepared")) is not None:
            return from_npz(saved)
        if prepared := self._steps[step].evaluation.prepare(self.bench()):
            self.store.files.write_sealed(f"{folder}/prepared", npz(prepared))
        return prepared

    def prepare(self, ids: list[str]) -> Failures:
        failures: Failures = {}
        self.share = 0.0
        for step, folder in self._folders(ids).items():
            with self._alone(step, failures):
                self._prepared(step, folder)
        return failures

    def _run(self, step: str, folder: str, number: int, chunk: Chunk, prepared: Arrays) -> Part:
        part = run_chunk(self._steps[step].evaluation, chunk, prepared, with_examples=number < 2)
        self.store.files.write_sealed(f"{folder}/{number}", part.to_bytes())
        return part

    def evaluate(self, ids: list[str], next_number: Callable[[], int]) -> Failures:
        """Pull chunks until none is left. Each is decoded once, for all the evaluations that lack it."""
        failures: Failures = {}
        bench, folders = self.bench(), self._folders(ids)
        prepared = {step: self._prepared(step, folders[step]) for step in ids}
        saved = {step: set(self.store.files.names(folders[step])) for step in ids}
        runs, taken = chunks(len(bench.images)), []

        def wanted() -> Iterator[Any]:
            while len(failures) < len(ids) and (number := next_number()) < len(runs):
                if any(str(number) not in saved[step] for step in ids):
                    taken.append(number)
                    yield runs[number]

        draws = worth_drawing_ahead(self._steps[step].evaluation.cell_draws_ahead(self.subject.size) for step in ids)
        ahead = 1 if self.seat.team.size > 1 else CHUNKS_AHEAD  # a chunk that is taken early is kept from the others
        for decoded in bench.images.stream(wanted(), len(runs[0]), ahead, partial(draw_ahead, bench.seed, draws)):
            number, chunk = taken.pop(0), Chunk(bench, decoded)
            for step in ids:
                self.pulse()
                if step not in failures and str(number) not in saved[step]:
                    with self._alone(step, failures):
                        self._run(step, folders[step], number, chunk, prepared[step])
            self.share = (number + 1) / len(runs)
        return failures

    def _parts(self, step: str, folder: str, prepared: Arrays) -> Iterator[Part]:
        for number, run in enumerate(chunks(self.data.eval.count)):
            if (saved := self._saved(f"{folder}/{number}")) is not None:
                yield Part.from_bytes(saved)
            else:
                yield self._run(step, folder, number, Chunk(self.bench(), self.bench().images.decode(run)), prepared)

    def finish(self, ids: list[str]) -> Failures:
        """Join each evaluation's chunks into its step."""
        failures: Failures = {}
        trained = self._trained()
        for step, folder in self._folders(ids).items():
            with self._alone(step, failures):
                self._commit(self._steps[step], step, folder, trained)
        return failures

    def _commit(self, planned: EvaluationStep, step: str, folder: str, trained: Manifest | None) -> None:
        assert planned.identity is not None
        prepared = self._prepared(step, folder)
        result = tally(planned.evaluation, self._parts(step, folder, prepared), prepared)
        files = result.files | {
            "rows.parquet": parquet_bytes(result.rows),
            "scores.parquet": parquet_bytes(result.scores),
        }
        summary = {
            "metrics": result.metrics,
            "skipped": self.data.eval.count - result.readable,
            "seconds": result.seconds,
        }
        self.store.commit(planned.identity, files, summary, self._provenance(), trained.weights if trained else None)

"""Runs a cell's training on one replica, with checkpoints and the finished weights going to the store."""

import logging
from functools import cached_property, partial
from typing import cast

import pyarrow as pa
from torch import nn

from orchestrator.execute.messages import Failure, StopRequested
from orchestrator.execute.open_cell import OpenCell
from orchestrator.store import layout
from orchestrator.store.errors import Damaged, StoreError
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import StepResult
from orchestrator.tuning.study import RungReport
from tasks.core.activity import mark_activity
from tasks.core.arrays import npz
from tasks.core.memory import free_unused_memory
from tasks.core.pictures import contact_sheet, picked_views
from tasks.core.values import Curve, Validation
from tasks.data.loader import Images
from tasks.evaluations.loaded_model import LoadedModel
from tasks.evaluations.validation import NoSuchMetric, detached_copy, validation_rows
from tasks.scoring.fast_paths import Techniques
from tasks.training.backward import place_for_training
from tasks.training.hooks import TrainingHooks
from tasks.training.loop import Training
from tasks.training.state import weights_bytes

log = logging.getLogger(__name__)


def _curve_bytes(curve: Curve) -> bytes:
    """Encode a training curve as Parquet, with nulls in the validation columns of points that have no validation."""
    keys = dict.fromkeys(key for point in curve for key in point)
    return parquet_bytes(pa.table({key: [point.get(key) for point in curve] for key in keys}))


def _curve_from(table: pa.Table) -> Curve:
    """Decode a stored training curve, leaving out the validation keys of points that have no validation."""
    optional = Validation.__optional_keys__
    points = [
        {key: value for key, value in row.items() if value is not None or key not in optional}
        for row in table.to_pylist()
    ]
    return cast(Curve, points)


class _StoreHooks(TrainingHooks):
    """The training loop's hooks for a sweep: checkpoints in the store, validation on the holdout, and stopping."""

    def __init__(self, cell: OpenCell, checkpoint_seconds: float, pause_after: int | None) -> None:
        step = cell.planned.training
        assert step is not None and step.id is not None
        self.cell = cell
        self.checkpoint = layout.checkpoint(step.id)
        self.unmasked = step.unmasked
        self.checkpoint_seconds = checkpoint_seconds
        self.pause_after = pause_after

    def load_checkpoint(self) -> bytes | None:
        return self.cell.saved(self.checkpoint)

    def save_checkpoint(self, data: bytes) -> None:
        self.cell.store.files.write_sealed(self.checkpoint, data)

    def load_unmasked(self) -> tuple[bytes, Curve] | None:
        store = self.cell.store
        done = store.manifest(self.unmasked.id) if self.unmasked and self.unmasked.id else None
        if done is None:
            return None
        try:
            return store.read(done, layout.WEIGHTS), _curve_from(store.table(done, layout.CURVES))
        except Damaged as error:
            self.cell.notes.append(str(error))
            return None

    def save_unmasked(self, model: nn.Module, curve: Curve) -> None:
        assert self.unmasked is not None and self.unmasked.identity is not None
        files = {layout.WEIGHTS: weights_bytes(model), layout.CURVES: _curve_bytes(curve)}
        result = StepResult(seconds=sum(point["seconds"] for point in curve), skipped=0)
        self.cell.store.commit(self.unmasked.identity, files, result, self.cell.provenance())

    @cached_property
    def _holdout(self) -> Images:
        holdout = self.cell.setup.holdout
        assert holdout is not None
        return self.cell.images(holdout, keep=True, rows=validation_rows(holdout.count))

    def validate(self, model: nn.Module) -> Validation:
        """Score a copy of the model on the holdout. If that fails, the curve lacks a point, and training continues."""
        cell = self.cell
        setup = cell.setup
        validator = cell.planned.validator
        if validator is None or not (validator.certificate or validator.by):
            return {}
        training = partial(cell.images, setup.separate_training) if setup.separate_training else None
        auxiliary = cell.planned.auxiliary_models
        try:
            loaded = LoadedModel(detached_copy(model), setup, self._holdout, cell.planned.seed, training, auxiliary)
            loaded.pulse = mark_activity
            loaded.techniques = Techniques(compile=False)
            return validator.measure(loaded)
        except (NoSuchMetric, StoreError):  # a study must not continue without a score that it could have had
            raise
        except Exception as error:
            log.exception("validation failed")
            cell.notes.append(f"{cell.planned.label} could not be validated after an epoch: {Failure.of(error).cause}")
            return {}

    def wants_stop(self) -> bool:
        return self.cell.stopping

    def report(self, share_done: float, curve: Curve) -> None:
        mark_activity()
        self.cell.meter.tick()
        self.cell.share = share_done
        self.cell.curve = curve


def train(cell: OpenCell, checkpoint_seconds: float, until: int | None = None) -> RungReport | None:
    """Train the cell's model. Every replica of the trial must call this, and the first one saves the result.

    With `until`, pause after that many epochs with masks, and return the holdout score there. The next call resumes
    from the checkpoint.
    """
    rung = _train(cell, checkpoint_seconds, until)
    free_unused_memory(cell.resources.device)
    return rung


def _rung(cell: OpenCell, training: Training, epoch: int) -> RungReport:
    """Return the holdout score and training curve of a tuning candidate that has paused after this epoch.

    The score is None if it was not measured, or if it comes from a checkpoint of an earlier run that scored candidates
    by another evaluation or metric.
    """
    curve = training.state.curve
    validator = cell.planned.validator
    point = next(point for point in curve if point["step"] == training.step_after(epoch))
    if validator is None or point.get("scored_by") != validator.scored_by:
        return RungReport(epoch, None, curve)
    return RungReport(epoch, point.get("score"), curve, point.get("merit"))


def _train(cell: OpenCell, checkpoint_seconds: float, until: int | None) -> RungReport | None:
    step = cell.planned.training
    team = cell.resources.team
    assert step is not None and step.identity is not None and cell.data.train is not None
    model = place_for_training(cell.starting_model(), cell.resources.device, cell.setup.model.supports_channels_last)
    images = cell.images(cell.data.train, keep=True)
    training = Training(model, images, step.strategy, step.recipe, step.patch, cell.planned.seed, team)
    finished = training.run(_StoreHooks(cell, checkpoint_seconds, until))
    if not finished:
        if until is None or training.state.step < training.step_after(until):
            raise StopRequested
        return _rung(cell, training, until)
    cell.curve = training.state.curve
    if team.rank == 0:
        examples, boxes = training.example_picks()
        files = {
            layout.WEIGHTS: weights_bytes(model),
            layout.CURVES: _curve_bytes(cell.curve),
            layout.PICKS: npz({"images": examples, "boxes": boxes}),
            layout.PICKS_PICTURE: contact_sheet(picked_views(examples, boxes)),
        }
        cell.store.commit(step.identity, files, StepResult(**training.summary()), cell.provenance())
    return None

"""A cell's training on one replica, with the store as its supervisor."""

import logging
from functools import cached_property, partial
from typing import cast

import pyarrow as pa
from torch import nn

from orchestrator.execute.cell import OpenCell
from orchestrator.execute.messages import Failure, Rung, StopRequested
from orchestrator.store import layout
from orchestrator.store.errors import Damaged, StoreError
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import StepResult
from tasks.core.activity import mark_activity
from tasks.core.arrays import npz
from tasks.core.memory import give_back
from tasks.core.pictures import contact_sheet, picked_views
from tasks.core.values import Curve, Validation
from tasks.data.loader import Images
from tasks.evaluations.loaded import LoadedModel
from tasks.evaluations.validation import NoSuchMetric, detached_copy, validation_rows
from tasks.scoring.fast_paths import Techniques
from tasks.training.backward import placed_for_training
from tasks.training.loop import Training
from tasks.training.state import weights_bytes
from tasks.training.supervisor import Supervisor

log = logging.getLogger(__name__)


def _curve_bytes(curve: Curve) -> bytes:
    """Only some points have a validation."""
    keys = dict.fromkeys(key for point in curve for key in point)
    return parquet_bytes(pa.table({key: [point.get(key) for point in curve] for key in keys}))


def _curve_from(table: pa.Table) -> Curve:
    """Without the nulls that stand for a validation which a point does not have."""
    optional = Validation.__optional_keys__
    points = ({k: v for k, v in row.items() if v is not None or k not in optional} for row in table.to_pylist())
    return cast(Curve, list(points))


class _StoreSupervisor(Supervisor):
    def __init__(self, cell: OpenCell, checkpoint_seconds: float, pause_after: int | None) -> None:
        step = cell.plan.training
        assert step is not None and step.id is not None
        self.cell, self.checkpoint, self.unmasked = cell, layout.checkpoint(step.id), step.unmasked
        self.checkpoint_seconds, self.pause_after = checkpoint_seconds, pause_after

    def load_checkpoint(self) -> bytes | None:
        return self.cell.saved(self.checkpoint)

    def save_checkpoint(self, data: bytes) -> None:
        self.cell.store.files.write_sealed(self.checkpoint, data)

    def load_unmasked(self) -> tuple[bytes, Curve] | None:
        store = self.cell.store
        if not (self.unmasked and self.unmasked.id and (done := store.manifest(self.unmasked.id))):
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
        """A failure here costs a point of the curve, and not the training."""
        cell, setup, validator = self.cell, self.cell.setup, self.cell.plan.validator
        if validator is None or not (validator.certificate or validator.by):
            return {}
        training = partial(cell.images, setup.separate_training) if setup.separate_training else None
        helpers = {name: info for step in cell.plan.evaluations for name, info in step.helpers.items()}
        try:
            loaded = LoadedModel(detached_copy(model), setup, self._holdout, cell.plan.seed, training, helpers)
            loaded.pulse, loaded.techniques = mark_activity, Techniques(compile=False)
            return validator.measure(loaded)
        except (NoSuchMetric, StoreError):  # a search must not go on without a score that it could have had
            raise
        except Exception as error:
            log.exception("validation failed")
            cell.notes.append(f"{cell.plan.label} could not be validated after an epoch: {Failure.of(error).cause}")
            return {}

    def wants_stop(self) -> bool:
        return self.cell.stopping

    def report(self, share_done: float, curve: Curve) -> None:
        mark_activity()
        self.cell.meter.tick()
        self.cell.share, self.cell.curve = share_done, curve


def train(cell: OpenCell, checkpoint_seconds: float, until: int | None = None) -> Rung | None:
    """Every replica of the team calls it, and the first commits the step. It pauses `until` a masked epoch."""
    rung = _train(cell, checkpoint_seconds, until)
    give_back(cell.resources.device)
    return rung


def _rung(cell: OpenCell, training: Training, epoch: int) -> Rung:
    """A checkpoint that another sweep has left may lack the score, or hold another."""
    curve, validator = training.state.curve, cell.plan.validator
    point = next(point for point in curve if point["step"] == training.step_after(epoch))
    is_ours = validator is not None and point.get("scored_by") == validator.scored_by
    return Rung(epoch, point.get("score"), curve, point.get("merit")) if is_ours else Rung(epoch, None, curve)


def _train(cell: OpenCell, checkpoint_seconds: float, until: int | None) -> Rung | None:
    step, seed, setup, team = cell.plan.training, cell.plan.seed, cell.setup, cell.resources.team
    assert step is not None and step.identity is not None and cell.data.train is not None
    model = placed_for_training(cell.starting_model(), cell.resources.device, setup.model.bears_channels_last)
    images = cell.images(cell.data.train, keep=True)
    training = Training(model, images, step.strategy, step.recipe, step.patch, seed, team)
    if not training.run(_StoreSupervisor(cell, checkpoint_seconds, until)):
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

"""A cell's training on one replica, with the store as its supervisor."""

import pyarrow as pa

from orchestrator.execute.cell import OpenCell
from orchestrator.execute.messages import StopRequested
from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes
from orchestrator.store.steps import StepResult
from tasks.core.activity import mark_activity
from tasks.core.arrays import npz
from tasks.core.memory import give_back
from tasks.core.pictures import contact_sheet, picked_views
from tasks.core.values import Curve
from tasks.training.backward import placed_for_training
from tasks.training.loop import Training
from tasks.training.state import weights_bytes
from tasks.training.supervisor import Supervisor


class _StoreSupervisor(Supervisor):
    def __init__(self, cell: OpenCell, step: str, checkpoint_seconds: float) -> None:
        self.cell, self.checkpoint, self.checkpoint_seconds = cell, layout.checkpoint(step), checkpoint_seconds

    def load_checkpoint(self) -> bytes | None:
        return self.cell.saved(self.checkpoint)

    def save_checkpoint(self, data: bytes) -> None:
        self.cell.store.files.write_sealed(self.checkpoint, data)

    def wants_stop(self) -> bool:
        return self.cell.stopping

    def report(self, share_done: float, curve: Curve) -> None:
        mark_activity()
        self.cell.share, self.cell.curve = share_done, curve


def train(cell: OpenCell, checkpoint_seconds: float) -> None:
    """Every replica of the team calls it, and the first commits the step."""
    _train(cell, checkpoint_seconds)
    give_back(cell.resources.device)


def _train(cell: OpenCell, checkpoint_seconds: float) -> None:
    step, seed, setup, team = cell.plan.training, cell.plan.seed, cell.setup, cell.resources.team
    assert step is not None and step.identity is not None and step.id is not None and cell.data.train is not None
    model = setup.model.build(setup.outputs, seed)
    model = placed_for_training(model, cell.resources.device, setup.model.bears_channels_last)
    images = cell.images(cell.data.train, keep=True)
    training = Training(model, images, step.strategy, step.recipe, step.patch, seed, team)
    if not training.run(_StoreSupervisor(cell, step.id, checkpoint_seconds)):
        raise StopRequested
    cell.curve = training.state.curve
    if team.rank == 0:
        examples, boxes = training.example_picks()
        files = {
            layout.WEIGHTS: weights_bytes(model),
            layout.CURVES: parquet_bytes(pa.Table.from_pylist(cell.curve)),
            layout.PICKS: npz({"images": examples, "boxes": boxes}),
            layout.PICKS_PICTURE: contact_sheet(picked_views(examples, boxes)),
        }
        cell.store.commit(step.identity, files, StepResult(**training.summary()), cell.provenance())

"""The state and the services that a cell's training and its evaluations share on one replica."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from orchestrator.execute.messages import StopRequested
from orchestrator.execute.usage import UsageMeter
from orchestrator.plan.steps import Cell
from orchestrator.store import layout
from orchestrator.store.errors import Damaged
from orchestrator.store.parquet import parquet_table
from orchestrator.store.provenance import Provenance, software
from orchestrator.store.states import finished_steps
from orchestrator.store.steps import Store
from tasks.core.activity import mark_activity
from tasks.core.devices import device_name
from tasks.core.errors import InputError
from tasks.core.values import Curve
from tasks.data.data_info import Selection
from tasks.data.loader import Images
from tasks.data.prefetch import Workers
from tasks.data.source import Source
from tasks.models.setup import ModelSetup
from tasks.training.drop_path import with_drop_path
from tasks.training.team import Team


@dataclass
class ReplicaResources:
    """What a replica reuses from one cell to the next: its device, its process group and its open data set."""

    device: torch.device
    team: Team = field(default_factory=Team)
    threads: int = 1
    sources: dict[str, Source] = field(default_factory=dict)
    """The data sets of the last cell, which the next one is likely to want."""


def _source_key(setup: ModelSetup) -> str:
    return setup.dataset.kind + setup.dataset.model_dump_json()


class OpenCell:
    """The cell that a replica is working on, with access to its model, its images and its saved work.

    A second thread reports progress by reading `share` (the fraction done), `curve` (the training curve) and `notes`
    (warnings for the user). It sets `stopping` to ask the work to save and end.
    """

    def __init__(self, cell: Cell, store: Store, resources: ReplicaResources) -> None:
        assert cell.setup is not None and cell.setup.data is not None
        self.planned = cell
        self.store = store
        self.resources = resources
        self.setup = cell.setup
        self.data = cell.setup.data
        self.stopping = False
        self.share = 0.0
        self.curve: Curve = []
        self.notes: list[str] = []
        self.meter = UsageMeter(resources.device, resources.threads)

    def saved(self, name: str) -> bytes | None:
        """Read a checkpoint or a partial result from the store, or return None if it is absent or damaged."""
        try:
            return self.store.files.read_sealed(name)
        except Damaged as error:
            self.notes.append(f"{error}, so that part of the work is redone.")
            return None

    def starting_model(self) -> nn.Module:
        """Build the model with the weights that the cell starts from, waiting for the store if they are kept there."""
        training = self.planned.training
        model = with_drop_path(self.setup.model, training.recipe.drop_path if training else None)
        return self.store.files.outlast(lambda: model.build(self.setup.outputs, self.planned.seed))

    def images(
        self, selection: Selection, keep: bool = False, rows: np.ndarray | None = None, dataset: str | None = None
    ) -> Images:
        """Return an `Images` reader for some of the cell's data set, or of another that one of its evaluations names.

        `selection` says which images, and `rows` can narrow it to some positions. `keep` caches decoded images.
        """
        setup = self.setup.on(dataset)
        key = _source_key(setup)
        if key not in self.resources.sources:
            wanted = set(map(_source_key, self.setup.on_every_dataset))
            self.resources.sources = {
                known: source for known, source in self.resources.sources.items() if known in wanted
            }
            self.resources.sources[key] = setup.dataset.source(download=True)
        index = self.store.files.read_sealed(layout.index(selection.fingerprint))
        if index is None:
            raise InputError("the dataset's index has gone from the store. Run the same command again.")
        workers = Workers.for_device(self.resources.device, self.resources.threads)
        table = parquet_table(index) if rows is None else parquet_table(index).take(rows)
        return setup.images(self.resources.sources[key], selection, table, workers, keep)

    def provenance(self) -> Provenance:
        """Describe the software, device and hardware use behind the training or evaluation that has just finished."""
        return Provenance(
            **software(),
            device=device_name(self.resources.device),
            replicas=self.resources.team.size,
            threads=self.resources.threads,
            finished=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            cell=self.planned.label,
            model=self.planned.facts(),
            usage=self.meter.take(),
        )

    def missing_steps(self) -> list[str]:
        """Return the ids of the cell's training and evaluations that have not finished.

        If work remains and the stored trained weights are damaged, the ids of the finished ones are returned too.
        """
        record = self.planned.record()
        done = finished_steps(record, self.store.manifests(set(record.step_ids)))
        missing = [step for step in record.step_ids if step not in done]
        if missing and record.training in done:
            try:
                self.store.read(done[record.training], layout.WEIGHTS)
            except Damaged as error:
                self.notes.append(str(error))
                return record.step_ids
        return missing

    def check_in(self) -> None:
        """Record that the replica is making progress, and raise `StopRequested` if the run is stopping.

        Call this between batches, so that the replica is not reported as stalled. It also samples hardware use.
        """
        mark_activity()
        self.meter.tick()
        if self.stopping:
            raise StopRequested

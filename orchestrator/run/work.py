"""What a plan has left to do, and in which order."""

from dataclasses import dataclass, replace

from orchestrator.cluster.sizing import Demand
from orchestrator.execute.messages import Assignment
from orchestrator.plan.packed import PackedCell, PackedPlan
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import CellRecord


@dataclass(frozen=True)
class CellToRun:
    assignment: Assignment
    state: CellState
    """When it was found to be unfinished."""
    follows: bool = False
    """Another cell takes it through its unmasked phase, or has done so."""

    @property
    def record(self) -> CellRecord:
        return self.state.record

    @property
    def trains(self) -> bool:
        return self.record.training in self.state.missing

    @property
    def unmasked(self) -> str | None:
        """The step of its unmasked phase, if it has yet to train."""
        return self.record.unmasked if self.trains else None

    @property
    def training_passes(self) -> float:
        return self.assignment.cell.passes[self.record.training or ""] if self.trains else 0

    @property
    def evaluation_passes(self) -> float:
        """Early exits are taken to save half."""
        return (sum(self.assignment.cell.passes[step] for step in self.state.missing) - self.training_passes) / 2

    @property
    def inherited_passes(self) -> float:
        return self.assignment.cell.passes[self.unmasked] if self.follows and self.unmasked else 0

    @property
    def passes(self) -> float:
        return self.training_passes - self.inherited_passes + self.evaluation_passes


def _assignment(cell: PackedCell, record: CellRecord, own: list[str]) -> Assignment:
    # Given weights' seeds share steps, which go to one cell so that the others need not wait for it.
    steps = record.step_ids if record.training else own
    rungs = record.candidate.rungs if record.candidate else None
    return Assignment(cell, record.training, steps, record.columns, rungs)


def cells_to_run(plan: PackedPlan, states: list[CellState], stored: set[str]) -> list[CellToRun]:
    """Those that others wait for come first, and then the longest, which packs best.

    `stored` holds the unmasked phases that are done.
    """
    found, covered = [], set[str]()
    for cell, state in zip(plan.cells, states, strict=True):
        if own := [step for step in state.missing if step not in covered]:
            covered.update(own)
            found.append(CellToRun(_assignment(cell, state.record, own), state))
    ordered, led, awaited = [], set[str | None](), set[str | None]()
    for one in sorted(found, key=lambda one: -one.passes):
        if one.unmasked and one.unmasked not in stored:
            (awaited if one.unmasked in led else led).add(one.unmasked)
        ordered.append(replace(one, follows=one.unmasked in stored or one.unmasked in awaited))
    return sorted(ordered, key=lambda one: one.follows or one.unmasked not in awaited)


def pending_cells(plan: PackedPlan) -> list[PackedCell]:
    return [cell for cell, record in zip(plan.cells, plan.sweep.cells, strict=True) if record.pending]


def demand_of(cells: list[CellToRun], plan: PackedPlan) -> Demand:
    """The cells that a search is yet to bring count too, since one shape serves the whole run."""
    pending = pending_cells(plan)
    batches = [cell.assignment.cell.batch_size or 1 for cell in cells if cell.trains]
    batches += [cell.batch_size for cell in pending if cell.batch_size]
    packed = [cell.assignment.cell for cell in cells] + pending
    return Demand(len(packed), min(batches, default=None), max(cell.chunks for cell in packed))

"""The conditions under which a number was measured, as sentences that go wherever the number is shown."""

from collections.abc import Collection

from orchestrator.console.terminal import count
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap
from tasks.evaluations.declarations import Declarations


def conditions_of(sweep: SweepMap, state: CellState, step: EvaluationRecord) -> list[str]:
    """The notes on one evaluation of a cell: those in the sweep's map, then the images that were skipped."""
    return [*sweep.notes_on(state.record), *skipped_images(state, step)]


def drawbacks_of(declared: Declarations, shown: Collection[str]) -> list[str]:
    """The metrics that are missing beside those shown: declared to stand side by side, and better when lower."""
    return [name for name in declared.side_by_side if name not in shown and declared.metric(name).better == "lower"]


def skipped_images(state: CellState, step: EvaluationRecord) -> list[str]:
    """A sentence each for the cell's training and for this evaluation, if it could not read some of its images."""
    images = "the holdout" if state.record.facts.get("split") == "holdout" else "the evaluation"
    steps = {"training": state.training, images: state.manifests.get(step.id or "")}
    dataset = state.record.names["dataset"]
    return [
        f"Dataset {dataset}: skipped {count(manifest.result['skipped'], 'unreadable image')} in {where}."
        for where, manifest in steps.items()
        if manifest and manifest.result["skipped"]
    ]

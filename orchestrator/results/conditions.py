"""The conditions under which a number was measured, as sentences that go wherever the number is shown."""

from orchestrator.console.terminal import count
from orchestrator.store.states import CellState
from orchestrator.store.sweep_map import EvaluationRecord, SweepMap


def conditions_of(sweep: SweepMap, state: CellState, step: EvaluationRecord) -> list[str]:
    """The notes on one evaluation of a cell: those on its data and its model, then the images that were skipped."""
    return [*sweep.notes_on(state.record), *skipped_images(state, step)]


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

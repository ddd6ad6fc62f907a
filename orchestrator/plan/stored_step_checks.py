"""Checks finished steps as new ones are checked, so that a result which would be refused today is not reused.

The checks are for too many skipped images and for weights that score at chance. Their settings are in no step's id, so
a step may have finished under laxer settings, or before the check existed.
"""

import numpy as np
import torch

from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.plan.steps import Cell, Plan
from orchestrator.store.steps import Manifest
from tasks.core.errors import InputError
from tasks.data.skip_limit import check_skipped
from tasks.evaluations.chance_guard import beats_chance, is_guarded, refuse_chance


def recheck_finished_steps(plan: Plan) -> None:
    """Raise `InputError` if any of the plan's stored results would be refused if it were computed now.

    A result is refused if it skipped too many unreadable images, or if it comes from supplied weights that score at
    chance. The limits can change without changing the result's id, so it may have been stored under laxer ones.
    """
    store = plan.grid.store
    if store is None or not store.exists:
        return
    cells = [cell for cell in plan.cells if _has_a_guard(cell)]
    manifests = store.manifests({step for cell in cells for step in cell.record().step_ids})
    tried: set[str] = set()
    for cell in cells:
        try:
            _recheck(cell, manifests, tried)
        except InputError as error:
            raise InputError(f"{cell.label}: {error}") from error


def _has_a_guard(cell: Cell) -> bool:
    if cell.setup is None or cell.setup.data is None:
        return False
    skips = any(setup.dataset.on_corrupt == "skip" for setup in cell.setup.on_every_dataset)
    return skips or (cell.training is None and is_guarded(cell.setup))


def _recheck(cell: Cell, manifests: dict[str, Manifest], tried: set[str]) -> None:
    """Raise `InputError` if a cell's stored results skipped too many images, or its supplied weights score at chance.

    `tried` collects the models whose weights have been checked, so that each is checked once for all its seeds.
    """
    setup = cell.setup
    assert setup is not None and setup.data is not None
    if cell.training and cell.training.id in manifests and setup.data.train:
        trained = manifests[cell.training.id]
        check_skipped(setup.dataset, trained.result["skipped"], setup.data.train.count, "training")
    finished = []
    for step in cell.evaluations:
        evaluated = cell.setup_of(step)
        if step.id in manifests and step.evaluation.needs_labels and evaluated.data:
            finished.append(manifests[step.id])
            check_skipped(evaluated.dataset, finished[-1].result["skipped"], evaluated.data.eval.count, "evaluation")
    if finished and cell.training is None and is_guarded(setup) and cell.model_key not in tried:
        tried.add(cell.model_key)
        assert setup.data.eval.index is not None
        commonest = np.bincount(setup.data.eval.index["label"].to_numpy()).max() / setup.data.eval.count
        if not any(_shows_skill(manifest, commonest) for manifest in finished):
            refuse_chance(load_untrained(cell, torch.device("cpu")))


def _shows_skill(evaluation: Manifest, chance: float) -> bool:
    """Return whether any accuracy in a stored evaluation is better than guessing, whose accuracy is `chance`."""
    accuracies = [metric for name, metric in evaluation.metrics.items() if name.endswith("accuracy")]
    return any(beats_chance(int(metric["value"] * metric["n"]), metric["n"], chance) for metric in accuracies)

"""A planned cell's model and images, ready for its evaluations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from orchestrator.plan.steps import Cell
from tasks.data.loader import Images
from tasks.data.selecting import Selection
from tasks.evaluations.loaded import LoadedModel

OpenImages = Callable[[Selection], Images]


def load_for_evaluation(cell: Cell, model: nn.Module, open_images: OpenImages) -> LoadedModel:
    """`model` is on its device."""
    setup = cell.setup
    assert setup is not None and setup.data is not None
    training = partial(open_images, setup.separate_training) if setup.separate_training else None
    helpers = {name: info for step in cell.evaluations for name, info in step.helpers.items()}
    return LoadedModel(model, setup, open_images(setup.data.eval), cell.seed, training, helpers)


def load_untrained(cell: Cell, device: torch.device) -> LoadedModel:
    """As it stands before any training, without a store."""
    setup = cell.setup
    assert setup is not None
    source, model = setup.dataset.source(download=True), setup.model.build(setup.outputs, cell.seed).to(device)
    return load_for_evaluation(cell, model, lambda selection: setup.images(source, selection, selection.index))

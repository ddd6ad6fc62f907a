"""Loads a planned cell's model and images, so that its evaluations can run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from orchestrator.plan.steps import Cell
from tasks.data.data_info import Selection
from tasks.data.loader import Images
from tasks.evaluations.loaded_model import LoadedModel

OpenImages = Callable[[Selection], Images]


def load_for_evaluation(cell: Cell, model: nn.Module, open_images: OpenImages) -> LoadedModel:
    """Bundle a model, which is already on its device, with the images and auxiliary models that the cell evaluates."""
    setup = cell.setup
    assert setup is not None and setup.data is not None
    training = partial(open_images, setup.separate_training) if setup.separate_training else None
    return LoadedModel(model, setup, open_images(setup.data.eval), cell.seed, training, cell.auxiliary_models)


def load_untrained(cell: Cell, device: torch.device) -> LoadedModel:
    """Load a cell's model with its starting weights, and its images, without using a store."""
    setup = cell.setup
    assert setup is not None
    source = setup.dataset.source(download=True)
    model = setup.model.build(setup.outputs, cell.seed).to(device)
    return load_for_evaluation(cell, model, lambda selection: setup.images(source, selection, selection.index))

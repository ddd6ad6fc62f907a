"""Loads a planned cell's model and images, so that its evaluations can run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from orchestrator.plan.steps import Cell
from tasks.data.data_info import Selection
from tasks.data.loader import Images
from tasks.evaluations.loaded_model import LoadedModel
from tasks.models.setup import ModelSetup

OpenImages = Callable[[Selection], Images]


def load_for_evaluation(cell: Cell, setup: ModelSetup, model: nn.Module, open_images: OpenImages) -> LoadedModel:
    """Bundle a model, which is already on its device, with the images of `setup` and the cell's auxiliary models."""
    assert setup.data is not None
    training = partial(open_images, setup.separate_training) if setup.separate_training else None
    return LoadedModel(model, setup, open_images(setup.data.eval), cell.seed, training, cell.auxiliary_models)


def load_untrained(cell: Cell, device: torch.device, dataset: str | None = None) -> LoadedModel:
    """Load a cell's model with its starting weights, and its own or another dataset's images, without using a store."""
    assert cell.setup is not None
    setup = cell.setup.on(dataset)
    source = setup.dataset.source(download=True)
    model = setup.model.build(setup.outputs, cell.seed).to(device)
    return load_for_evaluation(cell, setup, model, lambda selection: setup.images(source, selection, selection.index))

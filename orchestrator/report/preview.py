"""Draws the pictures for `masksweep preview`: each strategy's masks and each occlusion, on a few images."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.console.terminal import Terminal
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.plan.steps import Cell
from orchestrator.planner import ready_plan
from orchestrator.report.charts import render_figure
from orchestrator.report.estimates import grouped
from orchestrator.report.plots import evenly_spaced
from orchestrator.report.shared_folder import FolderRecord, SharedFolder
from orchestrator.report.sheets import image_columns
from orchestrator.report.wording import slug
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.api import Masker
from tasks.core.boxes import make_views
from tasks.core.devices import best_device, upload
from tasks.core.hashing import digest_of
from tasks.core.settings import pixels
from tasks.evaluations.loaded_model import EXAMPLES, Chunk
from tasks.training.base import Batch

MOST_LEVELS = 4  # for each kind of evaluation
ImageColumns = Iterator[tuple[str, np.ndarray]]
"""The columns of a preview picture, each a title and a uint8 array of images [N, 3, H, W]."""


def _wrapped_title(title: str) -> str:
    """Break an evaluation's title into lines that are short enough to stand above one column of images."""
    kind, _, settings = title.partition("/")
    return "\n".join([kind, *textwrap.wrap(settings.replace("/", ", "), 18)])


def _strategy_columns(cells: list[Cell], chunk: Chunk) -> ImageColumns:
    """Yield a column of example images under the masks that each training strategy chooses for them."""
    device = chunk.loaded.device
    trainings = {cell.names["strategy"]: cell.training for cell in cells if cell.training}
    for name, training in trainings.items():
        strategy = training.strategy
        if strategy.alters_images and not training.not_applicable:
            memory = np.full((len(chunk), strategy.memory_size), -1)
            scorer = chunk.loaded.scorer()
            batch = Batch(
                chunk.images, chunk.labels, training.patch, scorer, chunk.rngs(name), memory, chunk.preprocess
            )
            yield name, chunk.preprocess.to_pixels(strategy.checked_alteration(batch)[:, -1]).numpy()
            continue
        if not strategy.masks_images or training.not_applicable:
            continue
        fill = chunk.preprocess.fill_value(training.recipe.colour(strategy))
        masker = Masker(
            chunk.loaded.model,
            strategy.kind,
            patch=pixels(training.patch),
            fill=fill,
            drop_tokens=training.recipe.drops(strategy),
            **strategy.model_dump(),
        )
        boxes = masker.boxes(chunk.images, upload(chunk.labels, device), chunk.decoded.indices)
        views = make_views(chunk.images, upload(boxes, device), upload(fill, device))
        for view in range(strategy.views):
            title = f"{name}\nview {view + 1}" if strategy.views > 1 else name
            yield title, chunk.preprocess.to_pixels(views[view :: strategy.views]).numpy()


def _occlusion_columns(cell: Cell, chunk: Chunk) -> ImageColumns:
    """Yield a column of example images as altered by each kind of evaluation, at a few of its settings."""
    for same_kind in grouped(cell.evaluations, lambda step: step.evaluation.kind).values():
        applicable = [step for step in same_kind if not step.not_applicable and not step.dataset]
        for step in evenly_spaced(applicable, MOST_LEVELS):
            images = step.evaluation.illustrate(chunk)
            if images is not None:
                yield _wrapped_title(step.title), chunk.preprocess.to_pixels(images).numpy()


def _preview_columns(cells: list[Cell]) -> ImageColumns:
    """Yield the columns of one dataset and model's preview: the inputs, each strategy's masks, and each occlusion."""
    # Load the model of a cell that trains and applies, if there is one, since its head fits the dataset's labels.
    cells = sorted(
        cells, key=lambda cell: (bool(cell.training and cell.training.not_applicable), cell.training is None)
    )
    loaded = load_untrained(cells[0], best_device())
    indices = np.unique(np.linspace(0, len(loaded.images) - 1, EXAMPLES).astype(int))
    chunk = Chunk(loaded, loaded.images.decode(indices))
    yield "input", chunk.decoded.pixels.numpy()
    yield from _strategy_columns(cells, chunk)
    yield from _occlusion_columns(cells[0], chunk)


def write_previews(document: Document, store: Store, folder: Path, terminal: Terminal) -> None:
    """Write a picture of a sweep's masks and occlusions for each of its datasets and models, and print the paths.

    Strategies that search for their masks do so with the model's starting weights, since nothing is trained.
    """
    plan = ready_plan(expand(document, store), terminal.say)
    cells = [cell for cell in plan.cells if not cell.candidate]
    groups = grouped(cells, lambda cell: (cell.names["dataset"], cell.names["model"]))
    pictures = {}
    messages = []
    for number, ((dataset, model), group) in enumerate(groups.items(), 1):
        name = f"{number}-{slug(f'{dataset} {model}')}.png"
        pictures[name] = render_figure(image_columns(list(_preview_columns(group))), "png")
        messages.append(f"{dataset}, {model}: {folder / name}")
    # Each sweep has a record of its own, so that several can share the default folder.
    shared = SharedFolder(Files(str(folder)), "", f".masksweep-preview-{digest_of(document.name)[:8]}.json")
    shared.update(shared.record() or FolderRecord(document.name), pictures)
    for message in messages:
        terminal.say(message)

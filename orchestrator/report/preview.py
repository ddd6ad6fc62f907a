"""`preview`: what each strategy and occlusion does to a few of the user's images, before any training."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from orchestrator.console.terminal import Terminal
from orchestrator.plan.loading import load_untrained
from orchestrator.plan.planner import ready_plan
from orchestrator.plan.steps import Cell
from orchestrator.report.figures import save_figure
from orchestrator.report.folder import SharedFolder, Written
from orchestrator.report.sheets import gallery
from orchestrator.report.table import slug
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.api import Masker
from tasks.core.boxes import make_views
from tasks.core.devices import best_device, upload
from tasks.core.hashing import digest_of
from tasks.core.settings import pixels
from tasks.evaluations.loaded import EXAMPLES, Chunk

MOST_LEVELS = 4


def _in_lines(title: str) -> str:
    """Narrow enough for one column."""
    kind, _, settings = title.partition("/")
    return "\n".join([kind, *textwrap.wrap(settings.replace("/", ", "), 18)])


def _columns(cells: list[Cell]) -> Iterator[tuple[str, np.ndarray]]:
    loaded = load_untrained(cells[0], best_device())
    chunk = Chunk(loaded, loaded.images.decode(np.unique(np.linspace(0, len(loaded.images) - 1, EXAMPLES).astype(int))))
    yield "input", chunk.decoded.pixels.numpy()
    trainings = {cell.names["strategy"]: cell.training for cell in cells if cell.training}
    for name, step in trainings.items():
        if step.strategy.masks_images and not step.not_applicable:
            fill, settings = chunk.preprocess.fill_value(step.recipe.colour(step.strategy)), step.strategy.model_dump()
            drop = step.recipe.drops(step.strategy)
            masker = Masker(
                loaded.model, step.strategy.kind, patch=pixels(step.patch), fill=fill, drop_tokens=drop, **settings
            )
            boxes = masker.boxes(chunk.images, upload(chunk.labels, loaded.device), chunk.decoded.indices)
            views = make_views(chunk.images, upload(boxes, loaded.device), upload(fill, loaded.device))
            for view in range(count := step.strategy.views):
                yield (
                    name + (f"\nview {view + 1}" if count > 1 else ""),
                    chunk.preprocess.to_pixels(views[view::count]).numpy(),
                )
    for kind in dict.fromkeys(step.evaluation.kind for step in cells[0].evaluations):
        steps = [step for step in cells[0].evaluations if step.evaluation.kind == kind and not step.not_applicable]
        for index in np.unique(np.linspace(0, len(steps) - 1, MOST_LEVELS).round().astype(int)) if steps else ():
            if (images := steps[index].evaluation.illustrate(chunk)) is not None:
                yield _in_lines(steps[index].title), chunk.preprocess.to_pixels(images).numpy()


def write_previews(document: Document, store: Store, folder: Path, terminal: Terminal) -> None:
    """One picture for each data set and model. Searches use the weights as they stand before training."""
    pairings: dict[tuple[str, str], list[Cell]] = {}
    for cell in ready_plan(expand(document, store), terminal.say).cells:
        if not cell.candidate:
            pairings.setdefault((cell.names["dataset"], cell.names["model"]), []).append(cell)
    pictures, lines = {}, []
    for number, ((dataset, model), cells) in enumerate(pairings.items(), 1):
        # First comes one that applies, with a head that fits the training's labels.
        cells.sort(key=lambda cell: (bool(cell.training and cell.training.not_applicable), cell.training is None))
        name = f"{number}-{slug(f'{dataset} {model}')}.png"
        pictures[name] = save_figure(gallery(list(_columns(cells))), "png")
        lines.append(f"{dataset}, {model}: {folder / name}")
    # Each sweep has a record of its own, so that several can share the default folder.
    shared = SharedFolder(Files(str(folder)), "", f".masksweep-preview-{digest_of(document.name)[:8]}.json")
    shared.update(shared.record() or Written(document.name), pictures)
    for line in lines:
        terminal.say(line)

"""Inspects a sweep's data sets and models, each of them once however many cells use it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from orchestrator.plan.parent_images import ParentImages
from orchestrator.sweep.document import Value
from orchestrator.sweep.grid import Entry, Grid, GridCell
from orchestrator.sweep.validation import located
from tasks.core.errors import MissingInput, some
from tasks.data.copies import hashes_in
from tasks.data.data_info import DataInfo, inspect_dataset, inspect_for_tuning, with_test_split, without_seen_images
from tasks.data.dataset import Dataset
from tasks.models.inspection import inspect_model
from tasks.models.model import Model, ModelInfo
from tasks.models.other_datasets import set_up_elsewhere
from tasks.models.setup import ModelSetup, set_up_model
from tasks.scoring.model_examination import examined

Info = TypeVar("Info", DataInfo, ModelInfo)


def _data_line(name: str, data: DataInfo, holds_out: bool) -> str:
    """Describe a data set's classes, its splits and how its images are used, in one line."""
    classes = f"{len(data.classes):,} classes ({some(data.classes, 4)})" if data.labelled else "no classes"
    roles = {"to train": data.train}
    if holds_out and not data.tuned_on:
        roles["held out"] = data.eval
    else:
        roles["held out"] = data.tuned_on
        role = f"to evaluate from {data.eval.split}" if data.eval.split else "to evaluate"
        roles[role] = data.eval
    images = ", ".join(f"{selection.count:,} {role}" for role, selection in roles.items() if selection)
    return f"Dataset {name}: {classes}. Splits: {some(data.splits, 8) or 'none'}. Images: {images}."


class Inputs:
    """Looks up and caches what planning needs to know about a sweep's data sets and models.

    For a data set, that is its classes and lists of images. For a model, it is the architecture, the source of the
    weights and the preprocessing. An input that is not on this machine is added to `missing`, and its method returns
    None, so that the rest of the sweep can still be checked.
    """

    def __init__(self, grid: Grid, download: bool, announce: Callable[[str], None]) -> None:
        self._base = Path(grid.document.base)
        self._download = download
        self._announce = announce
        self.notes: dict[str, None] = {}
        self.missing: list[MissingInput] = []
        self._data: dict[Entry[Dataset], DataInfo | None] = {}
        self._tested: dict[Entry[Dataset], DataInfo | None] = {}
        self._is_tuned = grid.tuning is not None
        self._models: dict[str, ModelInfo | None] = {}
        self.parent_images = ParentImages(grid.store)
        self._other_datasets = grid.other_datasets
        learnt_from = {written.dataset for written in grid.evaluations if written.evaluation.learns}
        own = {cell.dataset for cell in grid.cells if None in learnt_from or cell.strategy.settings.trains}
        self._training_sets = own | learnt_from

    def add_notes(self, notes: Iterable[str]) -> None:
        """Collect messages to show to the user, each of them once."""
        self.notes |= dict.fromkeys(notes)

    def _inspect(self, about: str, at: Value, inspect: Callable[[], Info]) -> Info | None:
        info = None
        self._announce(f"Checking {about}")
        with located(at, about):
            try:
                info = inspect()
                missing = info.missing if isinstance(info, ModelInfo) else None
                self.add_notes(f"{about}: {note}" for note in info.notes)
            except MissingInput as error:
                missing = error
        if missing:
            self.missing.append(MissingInput(f"{at.where}: {about}: {missing}", missing.fetchable))
        return info

    def data(self, entry: Entry[Dataset]) -> DataInfo | None:
        """Return a data set's classes and its lists of training and evaluation images, or None if it is missing.

        For a tuned sweep, this does not read the test split.
        """
        if entry not in self._data:
            inspect = partial(inspect_dataset, entry.settings, self._download, entry in self._training_sets)
            if self._is_tuned and entry not in self._other_datasets:
                inspect = partial(inspect_for_tuning, entry.settings, self._download)
            self._data[entry] = self._inspect(f"dataset {entry.name}", entry.at, inspect)
        return self._data[entry]

    def test_data(self, entry: Entry[Dataset]) -> DataInfo | None:
        """Return a tuned sweep's data with its test split as the evaluation images. Call it only after tuning."""
        tuning_data = self.data(entry)
        if tuning_data and entry not in self._tested:
            inspect = partial(with_test_split, entry.settings, tuning_data, self._download)
            self._tested[entry] = self._inspect(f"the test split of {entry.name}", entry.at, inspect)
        return self._tested.get(entry)

    def data_lines(self) -> list[str]:
        """Return a line that describes each data set that has been inspected."""
        known = {entry.name: self._tested.get(entry) or data for entry, data in self._data.items()}
        holds_out = {entry.name for entry in self._data if entry.settings.holdout}
        return [_data_line(name, data, name in holds_out) for name, data in known.items() if data]

    def model(self, entry: Entry[Model]) -> ModelInfo | None:
        """Return a model's architecture, weights and preprocessing, after checking that it can be run."""

        def inspect() -> ModelInfo:
            given = (entry.parent.origin, entry.parent.config) if entry.parent else None
            return examined(inspect_model(entry.settings, self._base, self._download, given))

        key = entry.settings.model_dump_json()
        if entry.parent:
            key += entry.parent.label
            self.add_notes([entry.parent.note] if entry.parent.note else [])
        if key not in self._models:
            self._models[key] = self._inspect(f"model {entry.name}", entry.at, inspect)
        return self._models[key]

    def setup(self, cell: GridCell, on_test_split: bool = False) -> ModelSetup | None:
        """Choose the preprocessing and classification head for a cell's model and data set, and return a `ModelSetup`.

        Returns None if the model's configuration is not on this machine. Images that the model's starting weights are
        known to have been trained on are kept out of the evaluation.
        """
        data = self.test_data(cell.dataset) if on_test_split else self.data(cell.dataset)
        model = self.model(cell.model)
        if model is None:
            return None
        about = f"{cell.model.name} on {cell.dataset.name}"
        overrides = cell.dataset.preprocess | cell.model.preprocess
        with located(cell.model.at, about):
            if data:
                whole = data
                only_tunes = self._is_tuned and not on_test_split
                data = self._unseen_by_starting_weights(cell, model, cell.dataset.settings, whole, only_tunes)
                self.add_notes(f"{about}: {note}" for note in data.notes if note not in whole.notes)
            setup = set_up_model(
                cell.dataset.settings, data, model, overrides, cell.patch, cell.strategy.settings.trains
            )
        for note in (setup.note, *setup.model.notes):
            if note and note not in model.notes:
                self.add_notes([f"{about}: {note}"])
        return replace(
            setup, elsewhere={other.name: self._elsewhere(cell, setup, other) for other in self._other_datasets}
        )

    def _unseen_by_starting_weights(
        self, cell: GridCell, model: ModelInfo, dataset: Dataset, data: DataInfo, only_tunes: bool = False
    ) -> DataInfo:
        """Check evaluation images against those that a model's starting weights were trained on, or chosen on.

        `only_tunes` says that the images only score this sweep's candidates. They may have served an earlier tuning.
        """
        parent = cell.model.parent
        if parent is None:
            return self.parent_images.kept_apart_from_saved(model, dataset, data)
        data = self.parent_images.kept_apart(parent, dataset, data)
        return data if only_tunes else self.parent_images.kept_apart_from_holdout(parent, dataset, data)

    def _elsewhere(self, cell: GridCell, own: ModelSetup, other: Entry[Dataset]) -> ModelSetup:
        """Set a cell's model up for another data set, which may hold no image that it was trained or tuned on."""
        about = f"{cell.model.name} on {other.name}"
        data = whole = self.data(other)
        with located(other.at, about):
            if data and whole:
                data = self._unseen_by_starting_weights(cell, own.model, other.settings, data)
                if own.data and own.data.train:
                    seen = [own.data.train, own.holdout] if self._is_tuned else [own.data.train]
                    hashes = hashes_in(*(selection.index for selection in seen if selection))
                    what = f"{cell.dataset.name}'s {'training or holdout' if self._is_tuned else 'training'} images"
                    data = without_seen_images(other.settings, data, hashes, what, "Evaluate on other images")
                self.add_notes(f"{about}: {note}" for note in data.notes if note not in whole.notes)
            setup = set_up_elsewhere(own, other.settings, data)
        self.add_notes([f"{about}: {setup.note}"] if setup.note else [])
        return setup

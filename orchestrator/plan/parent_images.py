"""Prevents a model that starts from an earlier sweep's weights from being scored on the images that they learnt."""

import hashlib
from pathlib import Path

import numpy as np

from orchestrator.store import layout
from orchestrator.store.parquet import parquet_table
from orchestrator.store.steps import Store
from orchestrator.store.training_hashes import parse_training_hashes, read_training_hashes
from orchestrator.sweep.parents import Parent
from tasks.core.errors import InputError
from tasks.data.copies import HASH_COLUMNS, hashes_in
from tasks.data.data_info import DataInfo, recovered_hashes, without_seen_images
from tasks.data.dataset import Dataset
from tasks.models.model import ModelInfo

_REMEDY = "Give both sweeps the same holdout:, or evaluate on other images"


def _record_beside(model: ModelInfo) -> bytes | None:
    """Return the file of training-image hashes that `save-model` wrote beside a model's weights, if there is one."""
    if model.origin is None or model.origin.kind != "path":
        return None
    path = Path(model.origin.location)
    folder = path.parent if path.name == layout.WEIGHTS else path
    record = folder / layout.TRAINED_ON
    return record.read_bytes() if record.is_file() else None


def inherited_by(model: ModelInfo, parent: Parent | None) -> list[str]:
    """Return the fingerprints of the image sets that a model's starting weights are known to have been trained on."""
    if parent is not None:
        return list(parent.trained_on)
    record = _record_beside(model)
    return [hashlib.sha256(record).hexdigest()] if record else []


class ParentImages:
    """Looks up the images on which a model's starting weights were trained, to keep them out of its evaluation."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self.hashes: dict[str, np.ndarray] = {}
        """The image hashes that have been looked up, by the fingerprint of their set of training images."""

    def kept_apart(self, parent: Parent, dataset: Dataset, data: DataInfo) -> DataInfo:
        """Return `data` after checking its evaluation images against those that an earlier sweep's model trained on.

        `parent` is that earlier training. An image in both is normally an `InputError`. If the data set has
        `on_copies: skip`, it is left out of the result instead.
        """
        for fingerprint in parent.trained_on:
            if fingerprint not in self.hashes:
                self.hashes[fingerprint] = self._look_up(fingerprint, parent, dataset)
        seen = np.concatenate([self.hashes[fingerprint] for fingerprint in parent.trained_on])
        return without_seen_images(
            dataset, data, seen, f"images that '{parent.label}' or its own parents trained on", _REMEDY
        )

    def kept_apart_from_holdout(self, parent: Parent, dataset: Dataset, data: DataInfo) -> DataInfo:
        """Return `data` after checking its evaluation images against those on which tuning chose an earlier model."""
        if parent.chosen_on is None:
            return data
        assert self._store is not None
        index = self._store.files.read_sealed(layout.index(parent.chosen_on))
        listed = parquet_table(index) if index else None
        if listed is None or not set(HASH_COLUMNS) <= set(listed.column_names):
            raise InputError(
                f"the store does not say which images '{parent.label}' was tuned on. Run that sweep again."
            )
        what = f"the holdout on which '{parent.label}' won its tuning"
        return without_seen_images(dataset, data, hashes_in(listed), what, "Leave holdout: out to use the test split")

    def kept_apart_from_saved(self, model: ModelInfo, dataset: Dataset, data: DataInfo) -> DataInfo:
        """Return `data` after checking its evaluation images against those that a model from `save-model` trained on.

        An image in both is treated as in `kept_apart`. If the weights come from elsewhere, `data` is not checked.
        """
        record = _record_beside(model)
        if not record:
            return data
        try:
            seen = parse_training_hashes(record)
        except (ValueError, KeyError) as error:
            raise InputError(f"the {layout.TRAINED_ON} of {model.origin} is damaged. Save the model again.") from error
        self.hashes[hashlib.sha256(record).hexdigest()] = seen
        return without_seen_images(dataset, data, seen, f"images that {model.origin} was trained on", _REMEDY)

    def _look_up(self, fingerprint: str, parent: Parent, dataset: Dataset) -> np.ndarray:
        assert self._store is not None  # or there would be no parent
        saved = read_training_hashes(self._store, fingerprint)
        if saved is not None:
            return saved
        index = self._store.files.read_sealed(layout.index(fingerprint))  # all that the first release recorded
        hashes = recovered_hashes(dataset, fingerprint, parquet_table(index) if index else None)
        if hashes is None:
            raise InputError(
                f"the store does not say which images '{parent.label}' was trained on, so they cannot be kept out of "
                "the evaluation. Run that sweep again, which records them and redoes no step that is still right. If "
                "its data is gone, write its model out with masksweep save-model, and give that folder as arch:."
            )
        return hashes

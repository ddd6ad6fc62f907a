"""Keeps a model that starts from an earlier sweep's weights from being scored on what those were trained on."""

import hashlib
from pathlib import Path

import numpy as np

from orchestrator.store import layout
from orchestrator.store.parquet import parquet_table
from orchestrator.store.seen import hashes_from, read_seen
from orchestrator.store.steps import Store
from orchestrator.sweep.parents import Parent
from tasks.core.errors import InputError
from tasks.data.dataset import Dataset
from tasks.data.selecting import DataInfo, recovered_hashes, without_seen
from tasks.models.model import ModelInfo


def _record_beside(model: ModelInfo) -> bytes | None:
    """The hashes that `save-model` wrote beside these weights, if they are from there."""
    if model.origin is None or model.origin.kind != "path":
        return None
    place = Path(model.origin.location)
    record = (place.parent if place.name == layout.WEIGHTS else place) / layout.TRAINED_ON
    return record.read_bytes() if record.is_file() else None


def inherited_by(model: ModelInfo, parent: Parent | None) -> list[str]:
    """The fingerprints of the images that a model's given weights are known to have been trained on."""
    if parent is not None:
        return list(parent.trained_on)
    record = _record_beside(model)
    return [hashlib.sha256(record).hexdigest()] if record else []


class ParentImages:
    """Looks up which images a parent and its own ancestors were trained on."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self.hashes: dict[str, np.ndarray] = {}
        """Those that have been looked up, by the fingerprint of the training images."""

    def kept_apart(self, parent: Parent, dataset: Dataset, data: DataInfo) -> DataInfo:
        """The data on which the parent's child may be evaluated. Raises InputError if it has seen some of them."""
        for fingerprint in parent.trained_on:
            if fingerprint not in self.hashes:
                self.hashes[fingerprint] = self._look_up(fingerprint, parent, dataset)
        seen = np.concatenate([self.hashes[fingerprint] for fingerprint in parent.trained_on])
        return without_seen(dataset, data, seen, f"images that '{parent.label}' or its own parents trained on")

    def kept_apart_from_saved(self, model: ModelInfo, dataset: Dataset, data: DataInfo) -> DataInfo:
        """The same for weights in a folder from `save-model`. Any other weights may be evaluated on all the data."""
        record = _record_beside(model)
        if not record:
            return data
        try:
            seen = self.hashes[hashlib.sha256(record).hexdigest()] = hashes_from(record)
        except (ValueError, KeyError) as error:
            raise InputError(f"the {layout.TRAINED_ON} of {model.origin} is damaged. Save the model again.") from error
        return without_seen(dataset, data, seen, f"images that {model.origin} was trained on")

    def _look_up(self, fingerprint: str, parent: Parent, dataset: Dataset) -> np.ndarray:
        assert self._store is not None  # or there would be no parent
        if (saved := read_seen(self._store, fingerprint)) is not None:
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

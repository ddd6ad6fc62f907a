"""Keeps a model that starts from an earlier sweep's weights from being scored on what those were trained on."""

import numpy as np
import pyarrow as pa

from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes, parquet_table
from orchestrator.store.steps import Store
from orchestrator.sweep.parents import Parent
from tasks.core.errors import InputError
from tasks.data.dataset import Dataset
from tasks.data.selecting import DataInfo, recovered_hashes, without_seen


def seen_file(hashes: np.ndarray) -> bytes:
    """The content of `layout.seen` for images with these hashes."""
    return parquet_bytes(pa.table({"hash": hashes}))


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

    def _look_up(self, fingerprint: str, parent: Parent, dataset: Dataset) -> np.ndarray:
        assert self._store is not None  # or there would be no parent
        files = self._store.files
        if saved := files.read_sealed(layout.seen(fingerprint)):
            return parquet_table(saved)["hash"].to_numpy()
        index = files.read_sealed(layout.index(fingerprint))  # all that the first release recorded
        hashes = recovered_hashes(dataset, fingerprint, parquet_table(index) if index else None)
        if hashes is None:
            raise InputError(
                f"the store does not say which images '{parent.label}' was trained on, so they cannot be kept out of "
                "the evaluation. Run that sweep again, which records them and redoes no step that is still right. If "
                "its data is gone, write its model out with masksweep save-model, and give that folder as arch:."
            )
        return hashes

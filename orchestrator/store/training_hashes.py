"""Stored hashes of the images that a model was trained on, so that it is never evaluated on those images."""

import numpy as np
import pyarrow as pa

from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes, parquet_table
from orchestrator.store.steps import Store


def training_hashes_file(hashes: np.ndarray) -> bytes:
    """Serialise the hashes of training images as the content of a Parquet file."""
    return parquet_bytes(pa.table({"hash": hashes}))


def parse_training_hashes(data: bytes) -> np.ndarray:
    """Read the hashes of training images from the content of a file that `training_hashes_file` made."""
    return parquet_table(data)["hash"].to_numpy()


def read_training_hashes(store: Store, fingerprint: str) -> np.ndarray | None:
    """Return the hashes of the training images with this fingerprint, or None if the store has no record of them."""
    data = store.files.read_sealed(layout.seen(fingerprint))
    return parse_training_hashes(data) if data else None

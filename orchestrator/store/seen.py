"""The hashes of the images that weights were trained on, which they must never be evaluated on."""

import numpy as np
import pyarrow as pa

from orchestrator.store import layout
from orchestrator.store.parquet import parquet_bytes, parquet_table
from orchestrator.store.steps import Store


def seen_file(hashes: np.ndarray) -> bytes:
    """The content of a file that lists these hashes."""
    return parquet_bytes(pa.table({"hash": hashes}))


def hashes_from(data: bytes) -> np.ndarray:
    return parquet_table(data)["hash"].to_numpy()


def read_seen(store: Store, fingerprint: str) -> np.ndarray | None:
    """The hashes of the training images with this fingerprint, or None if the store has no record of them."""
    data = store.files.read_sealed(layout.seen(fingerprint))
    return hashes_from(data) if data else None

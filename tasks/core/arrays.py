"""Named NumPy arrays, as bytes that hold no pickle."""

import io
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

Arrays = dict[str, np.ndarray]


def npz(arrays: Mapping[str, ArrayLike]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **{name: np.asarray(values) for name, values in arrays.items()})
    return buffer.getvalue()


def from_npz(data: bytes) -> Arrays:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)

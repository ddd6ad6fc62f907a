"""Conversion between named NumPy arrays and the bytes of an .npz file, without pickles."""

import io
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

Arrays = dict[str, np.ndarray]
"""NumPy arrays by name, such as those that an evaluation's `prepare` method returns."""


def npz(arrays: Mapping[str, ArrayLike]) -> bytes:
    """Return the bytes of an .npz file that holds these arrays. Arrays of Python objects are refused."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **{name: np.asarray(values) for name, values in arrays.items()})
    return buffer.getvalue()


def from_npz(data: bytes) -> Arrays:
    """Return the named arrays in the bytes of an .npz file."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        return dict(archive)

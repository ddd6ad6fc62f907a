"""Checks of the images and labels that a caller hands to the Python API."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tasks.core.errors import InputError


def checked_images(images: Any) -> torch.Tensor:
    """Return a caller's tensor or NumPy array as a float tensor [N, C, H, W], or raise `InputError`."""
    if isinstance(images, np.ndarray) and images.dtype.kind == "f":
        images = torch.from_numpy(np.array(images, np.float32))
    if not isinstance(images, torch.Tensor) or images.ndim != 4 or not images.is_floating_point():
        raise InputError("images must be a float tensor [N, C, H, W], preprocessed for the model.")
    if images.shape[3] in (1, 3) and images.shape[1] > 4:
        raise InputError(
            f"the images have the shape {list(images.shape)}, with their channels last, but the order of the axes must "
            "be [N, C, H, W]. Pass images.permute(0, 3, 1, 2), and wrap a model that wants its channels last."
        )
    return images


def checked_labels(labels: Any, count: int) -> np.ndarray:
    """Return a caller's tensor, array or list of labels as `count` whole class numbers, or raise `InputError`."""
    values = labels.detach().cpu().double().numpy() if isinstance(labels, torch.Tensor) else np.asarray(labels)
    if values.shape != (count,):
        raise InputError(
            f"there are {count} images but labels of shape {list(values.shape)}. Give one class number per image."
        )
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"labels must be class numbers, not {values[:1].tolist()}. Give the index of each class in the model's "
            "output."
        )
    not_whole = values[~np.isfinite(values) | (values != np.round(values.astype(float)))]
    if len(not_whole):
        raise InputError(
            f"labels must be whole class numbers, and {not_whole[0]:g} is not. Soft labels cannot be used."
        )
    return values.astype(np.int64)


def labelled_batches(images: Any, labels: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (images, labels) pairs, from either one batch with its labels or a loader of such pairs."""
    if isinstance(images, torch.Tensor | np.ndarray):
        if labels is None:
            raise InputError("certify needs the true labels of the images.")
        yield images, labels
        return
    if labels is not None or not isinstance(images, Iterable):
        raise InputError(
            "give either one tensor [N, C, H, W] with labels, or a loader of (images, labels) pairs without labels. "
            "torch.stack makes one tensor from a list of images."
        )
    for batch in images:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            found = f"{len(batch)} values" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
            raise InputError(
                f"the loader must give (images, labels) pairs, but a batch is {found}. Pick the two out, as in "
                "((batch[0], batch[1]) for batch in loader)."
            )
        yield batch[0], batch[1]

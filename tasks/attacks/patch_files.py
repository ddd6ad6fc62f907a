"""Saves a universal patch as a PNG file, and reads a ready one. The file's alpha channel is the patch's outline."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tasks.core.errors import InputError, one_line
from tasks.core.sizes import Size
from tasks.data.decoding import Decoding, is_deep

MOST_PIXELS = 50_000_000


def patch_png(patch: np.ndarray, opacity: np.ndarray) -> bytes:
    """Encode a patch [3, h, w] and its opacity [h, w], both from 0 to 1, as a PNG file of the same size."""
    file = io.BytesIO()
    Image.fromarray(np.rint(np.dstack([*patch, opacity]) * 255).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def read_patch(path: Path, size: Size) -> tuple[np.ndarray, Size]:
    """Read a picture, and resize it to fit a patch of this (height, width) without stretching it.

    Returns:
        Its uint8 RGBA pixels [4, h, w], and its (height, width) in the file.

    Raises:
        InputError: The file is not a picture, or nothing of it is visible.
    """
    try:
        with Image.open(path) as file:
            if file.width * file.height > MOST_PIXELS:
                raise ValueError(f"it has over {MOST_PIXELS:,} pixels")
            picture = (Decoding().rgb(file) if is_deep(file) else ImageOps.exif_transpose(file)).convert("RGBA")
        fitted = ImageOps.pad(picture, (size[1], size[0]), Image.Resampling.BOX, color=(0, 0, 0, 0))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"the patch's image {path} cannot be read: {getattr(error, 'strerror', None) or one_line(error)}. Give the "
            "path of a PNG file, from the sweep file's folder."
        ) from None
    pixels = np.asarray(fitted).transpose(2, 0, 1).copy()
    if not pixels[3].any():
        raise InputError(f"the patch's image {path} is wholly transparent, so it would change nothing. Give another.")
    return pixels, (picture.height, picture.width)

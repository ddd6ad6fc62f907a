"""Measuring the traits of each image that planning needs: its size, rotation, range, transparency and hashes.

Every file has to be decoded for this, so the results are cached by each image's content.
"""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from tasks.core.activity import mark_activity
from tasks.core.cached_tables import CachedTable
from tasks.core.hashing import digest_of
from tasks.data.decoding import exif_turn, is_deep
from tasks.data.source import DECODING_ERRORS, ArraySource, Source, check_size, short_hash, short_hashes

_VERSION = 2  # increase this whenever `traits_of_file` changes, so that cached results are not reused
_BATCH = 256


class _Traits(NamedTuple):
    """The size, pixel range, transparency and hashes of one image. An unreadable image has the default values."""

    file_hash: int = 0
    pixel_hash: int = 0
    """A hash of the decoded pixels, which is the same in every lossless format."""
    side: int = 0
    """The longer side, in pixels."""
    rotated: bool = False
    deep: bool = False
    """Whether the image is greyscale with more than 8 bits per pixel."""
    deep_colour: bool = False
    """Whether the image has several 16-bit channels, of which Pillow reads only the upper 8 bits."""
    floating: bool = False
    lowest: float = 0.0
    """With `highest`, the range of the pixel values. It is measured only for images of more than 8 bits."""
    highest: float = 0.0
    transparent: bool = False
    ink: bool = False
    """Whether the picture is drawn in the alpha channel, and would vanish if that were dropped."""


TRAITS = np.dtype(list(_Traits.__annotations__.items()))


def _pixel_hash(pixels: np.ndarray) -> int:
    """Hash pixels [H, W] or [H, W, C]. An 8-bit greyscale image gets the same hash as its RGB conversion."""
    if pixels.ndim == 2 and pixels.dtype == np.uint8:
        pixels = pixels[..., None].repeat(3, axis=2)
    return short_hash(str(pixels.shape).encode() + pixels.tobytes())


def _is_ink(rgba: np.ndarray) -> bool:
    """Return whether the picture in RGBA pixels [H, W, 4] is drawn in the alpha channel alone.

    That is so if nearly all the visible pixels have the same colour as the most transparent pixel.
    """
    pixels = rgba.reshape(-1, 4)
    ground = pixels[pixels[:, 3].argmin(), :3]
    visible = pixels[pixels[:, 3] > 0, :3]
    return len(visible) > 0 and bool((visible == ground).all(axis=1).mean() > 0.9)


def _rgba_if_transparent(image: Image.Image) -> np.ndarray | None:
    """Return an image's RGBA pixels [H, W, 4] if any of them is not fully opaque, and otherwise None."""
    if not image.has_transparency_data:
        return None
    rgba = np.asarray(image.convert("RGBA"))
    return rgba if rgba[..., 3].min() < 255 else None


def traits_of_file(content: bytes) -> _Traits:
    """Decode the bytes of an image file, and measure its size, pixel range, transparency and hashes."""
    file_hash = short_hash(content)
    with Image.open(io.BytesIO(content)) as image:
        check_size(image)
        traits = _Traits(file_hash, file_hash, max(image.size), deep=is_deep(image), floating=image.mode == "F")
        has_16_bit_channels = any(f";16{byte_order}" in str(image.tile) for byte_order in "BLN")
        traits = traits._replace(deep_colour=not traits.deep and has_16_bit_channels)
        # Pillow decodes a whole PNG to look for its EXIF data, so first see whether it can have any.
        if image.format != "PNG" or any(mark in content for mark in (b"eXIf", b"Raw profile type", b"adobe.xmp")):
            traits = traits._replace(rotated=exif_turn(image) is not None)
        rgba = None if traits.deep else _rgba_if_transparent(image)
        if traits.deep:
            pixels = np.asarray(image, np.float64)
            traits = traits._replace(lowest=pixels.min(), highest=pixels.max())
        elif rgba is not None:
            pixels = rgba
            traits = traits._replace(transparent=True, ink=_is_ink(rgba))
        else:
            pixels = np.asarray(image.convert("RGB"))
        if traits.deep_colour:
            traits = traits._replace(highest=257 * int(pixels[..., :3].max()))
        return traits._replace(pixel_hash=_pixel_hash(pixels))


def _measure(source: Source, split: str, keys: Sequence[str]) -> np.ndarray:
    """Open each of these images and return their sizes, hashes and other traits [N], without using the cache."""
    found = []
    for key in keys:
        item = source.open(split, key)
        if isinstance(item, np.ndarray):
            pixel_hash = _pixel_hash(item)
            found.append(_Traits(file_hash=pixel_hash, pixel_hash=pixel_hash, side=max(item.shape[:2])))
            continue
        try:
            found.append(traits_of_file(item if isinstance(item, bytes) else Path(item).read_bytes()))
        except DECODING_ERRORS:  # the image is reported or skipped later, when it is read for a model
            found.append(_Traits())
    mark_activity()
    return np.array(found, TRAITS)


def _file_hashes(source: Source, split: str, keys: Sequence[str]) -> np.ndarray | None:
    """Return the `short_hash` [N] of each image's encoded bytes, or None if the source cannot supply them."""
    if (digests := source.image_digests(split, keys)) is None:
        return source.image_hashes(split, keys)
    return short_hashes(digests)


def hash_only_traits(source: Source, split: str, keys: Sequence[str]) -> np.ndarray | None:
    """Return a structured array [N] of `TRAITS` (image properties) with only the hashes set, decoding no image.

    Each file's hash is also used as its pixel hash. Returns None if the source cannot supply file hashes.
    """
    if (hashes := _file_hashes(source, split, keys)) is None:
        return None
    traits = np.zeros(len(keys), TRAITS)
    traits["file_hash"] = traits["pixel_hash"] = hashes
    return traits


def traits_of(source: Source, split: str, keys: Sequence[str], cache_key: object) -> np.ndarray:
    """Return the size, pixel range, transparency and hashes of these images, as a structured array [N] of `TRAITS`.

    Only images that are not in the cache are decoded. `cache_key` is a JSON value that identifies the data set.
    """
    if isinstance(source, ArraySource):
        return _measure(source, split, keys)
    hashes = _file_hashes(source, split, keys)
    ids = hashes
    if ids is None:  # a plug-in's source, which has only one digest for all its images
        digest = source.digest(split, keys)
        ids = np.array([short_hash(f"{digest}/{split}/{key}".encode()) for key in keys], np.int64)

    cache = CachedTable("scans", digest_of(["traits", _VERSION, cache_key]))
    known_ids, known = _read_cache(cache)
    is_known = np.isin(ids, known_ids)
    found = np.zeros(len(keys), TRAITS)
    found[is_known] = known[np.searchsorted(known_ids, ids[is_known])]

    new = np.flatnonzero(~is_known)
    if new.size:
        batches = [[keys[row] for row in new[start : start + _BATCH]] for start in range(0, len(new), _BATCH)]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            found[new] = np.concatenate(list(pool.map(lambda batch: _measure(source, split, batch), batches)))
        # An image that was unreadable, or has changed since it was hashed, is not cached.
        is_reliable = found["side"][new] > 0 if hashes is None else found["file_hash"][new] == hashes[new]
        new = new[is_reliable]
        _write_cache(cache, np.concatenate([known_ids, ids[new]]), np.concatenate([known, found[new]]))
    return found


def _read_cache(cache: CachedTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the cached properties of images: their sorted ids [N], and a matching structured array [N] of `TRAITS`.

    An image's id is a 64-bit hash that changes with its content. Both arrays are empty if there is no cache.
    """
    table = cache.read()
    if table is None:
        return np.zeros(0, np.int64), np.zeros(0, TRAITS)
    traits = np.zeros(len(table), TRAITS)
    for name in _Traits._fields:
        traits[name] = table[name].to_numpy()
    return table["id"].to_numpy(), traits


def _write_cache(cache: CachedTable, ids: np.ndarray, traits: np.ndarray) -> None:
    ids, rows = np.unique(ids, return_index=True)
    cache.write(pa.table({"id": ids} | {name: traits[name][rows] for name in _Traits._fields}))

"""What planning needs to know of each image: its size, rotation, range and transparency, and hashes of its content.

Finding that out means opening every file, so the answers are cached by each image's content.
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
from tasks.data.decoding import exif_turn, is_deep
from tasks.data.records import read_record, write_record
from tasks.data.source import DECODING_ERRORS, ArraySource, Source, check_size, short_hash, short_hashes

_VERSION = 2  # of what `_traits_of` finds
_BATCH = 256


class _Traits(NamedTuple):
    """One image's traits. An unreadable image has the defaults."""

    file_hash: int = 0
    pixel_hash: int = 0
    """The same in every lossless format."""
    side: int = 0
    """The longer one, in pixels."""
    rotated: bool = False
    deep: bool = False
    """It is grey, with more than 8 bits a pixel."""
    deep_colour: bool = False
    """It has several channels of 16 bits, of which Pillow reads the upper 8."""
    floating: bool = False
    lowest: float = 0.0
    """With `highest`, the range of its values if it is deep."""
    highest: float = 0.0
    transparent: bool = False
    ink: bool = False
    """Its picture is in the alpha channel, and would vanish with it."""


TRAITS = np.dtype(list(_Traits.__annotations__.items()))


def _pixel_hash(pixels: np.ndarray) -> int:
    """Of pixels [H, W] or [H, W, C]. 8-bit grey hashes like the RGB that it becomes."""
    if pixels.ndim == 2 and pixels.dtype == np.uint8:
        pixels = pixels[..., None].repeat(3, axis=2)
    return short_hash(str(pixels.shape).encode() + pixels.tobytes())


def _is_ink(rgba: np.ndarray) -> bool:
    """Whether nearly all the visible pixels of [H, W, 4] have the colour that the most transparent one has."""
    pixels = rgba.reshape(-1, 4)
    ground, visible = pixels[pixels[:, 3].argmin(), :3], pixels[pixels[:, 3] > 0, :3]
    return len(visible) > 0 and bool((visible == ground).all(axis=1).mean() > 0.9)


def _traits_of(content: bytes) -> _Traits:
    """Decode an image file, and find its traits."""
    file_hash = short_hash(content)
    with Image.open(io.BytesIO(content)) as image:
        check_size(image)
        traits = _Traits(file_hash, file_hash, max(image.size), deep=is_deep(image), floating=image.mode == "F")
        traits = traits._replace(deep_colour=not traits.deep and any(f";16{o}" in str(image.tile) for o in "BLN"))
        # Pillow decodes a whole PNG to look for its EXIF data, so first see whether it can have any.
        if image.format != "PNG" or any(mark in content for mark in (b"eXIf", b"Raw profile type", b"adobe.xmp")):
            traits = traits._replace(rotated=exif_turn(image) is not None)
        if traits.deep:
            pixels = np.asarray(image, np.float64)
            traits = traits._replace(lowest=pixels.min(), highest=pixels.max())
        elif image.has_transparency_data and (rgba := np.asarray(image.convert("RGBA")))[..., 3].min() < 255:
            pixels, traits = rgba, traits._replace(transparent=True, ink=_is_ink(rgba))
        else:
            pixels = np.asarray(image.convert("RGB"))
        if traits.deep_colour:
            traits = traits._replace(highest=257 * int(pixels[..., :3].max()))
        return traits._replace(pixel_hash=_pixel_hash(pixels))


def _examine(source: Source, split: str, keys: Sequence[str]) -> np.ndarray:
    found = []
    for key in keys:
        item = source.open(split, key)
        if isinstance(item, np.ndarray):
            found.append(_Traits(own := _pixel_hash(item), own, max(item.shape[:2])))
            continue
        try:
            found.append(_traits_of(item if isinstance(item, bytes) else Path(item).read_bytes()))
        except DECODING_ERRORS:  # whoever reads the image reports it, or skips it
            found.append(_Traits())
    mark_activity()
    return np.array(found, TRAITS)


def _file_hashes(source: Source, split: str, keys: Sequence[str]) -> np.ndarray | None:
    """The `short_hash` of each image's file, if the source remembers them."""
    if (digests := source.image_digests(split, keys)) is None:
        return source.image_hashes(split, keys)
    return short_hashes(digests)


def hashes_alone(source: Source, split: str, keys: Sequence[str]) -> np.ndarray | None:
    """Traits that hold only the files' hashes, which need no image to be opened. None if the source has none."""
    if (hashes := _file_hashes(source, split, keys)) is None:
        return None
    traits = np.zeros(len(keys), TRAITS)
    traits["file_hash"] = traits["pixel_hash"] = hashes
    return traits


def traits_of(source: Source, split: str, keys: Sequence[str], dataset: object) -> np.ndarray:
    """The traits of these images, as a structured array [N]. `dataset` names the record that caches them."""
    if isinstance(source, ArraySource):
        return _examine(source, split, keys)
    hashes = _file_hashes(source, split, keys)
    ids = hashes
    if ids is None:  # a plug-in's source, which fingerprints its images only all together
        digest = source.digest(split, keys)
        ids = np.array([short_hash(f"{digest}/{split}/{key}".encode()) for key in keys], np.int64)
    record = ["traits", _VERSION, dataset]
    known_ids, known = _recall(record)
    found, is_known = np.zeros(len(keys), TRAITS), np.isin(ids, known_ids)
    found[is_known] = known[np.searchsorted(known_ids, ids[is_known])]
    if (new := np.flatnonzero(~is_known)).size:
        batches = [[keys[row] for row in new[start : start + _BATCH]] for start in range(0, len(new), _BATCH)]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            found[new] = np.concatenate(list(pool.map(lambda batch: _examine(source, split, batch), batches)))
        # An image that was unreadable, or has changed since it was hashed, is looked at again next time.
        new = new[found["side"][new] > 0 if hashes is None else found["file_hash"][new] == hashes[new]]
        _remember(record, np.concatenate([known_ids, ids[new]]), np.concatenate([known, found[new]]))
    return found


def _recall(record: object) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids of the images that have been examined, and their traits."""
    if (table := read_record(record)) is None:
        return np.zeros(0, np.int64), np.zeros(0, TRAITS)
    traits = np.zeros(len(table), TRAITS)
    for name in _Traits._fields:
        traits[name] = table[name].to_numpy()
    return table["id"].to_numpy(), traits


def _remember(record: object, ids: np.ndarray, traits: np.ndarray) -> None:
    ids, rows = np.unique(ids, return_index=True)
    write_record(record, pa.table({"id": ids} | {name: traits[name][rows] for name in _Traits._fields}))

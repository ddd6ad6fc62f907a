"""Thumbnails of images that were not certified, so that a report can show them without the data set.

Only the nearest misses are kept, since those are the images that another model is likeliest to certify.
"""

import io
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tasks.core.sizes import Size

MISSES_FILE = "misses.parquet"
MOST_MISSES = 64
MOST_MISSES_PER_CHUNK = 8
LONGEST_SIDE = 112


@dataclass(frozen=True)
class Miss:
    """A thumbnail of an image that was not certified, with the masks under which the model was wrong."""

    image: str
    """The image's name in the results."""
    nearness: float
    """The share of its scored masked views that were correct."""
    prediction: int
    """The class that was predicted under the failing masks."""
    boxes: list[list[float]]
    """The failing masks, in shares of the picture's height and width."""
    jpeg: bytes
    """The thumbnail, without masks."""

    @classmethod
    def of(cls, image: str, nearness: float, prediction: int, boxes: np.ndarray, pixels: np.ndarray) -> "Miss":
        """Make the thumbnail of an uncertified image, from its failing masks [K, 4] in px and its bytes [3, H, W]."""
        picture = Image.fromarray(pixels.transpose(1, 2, 0))
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=90)
        height, width = pixels.shape[1:]
        return cls(image, nearness, prediction, (boxes / (height, width, height, width)).tolist(), buffer.getvalue())

    def pixels(self, masked: bool) -> np.ndarray:
        """Decode the thumbnail into bytes [H, W, 3]. If `masked`, the failing masks are painted grey."""
        pixels = np.array(Image.open(io.BytesIO(self.jpeg)))
        if masked:
            height, width = pixels.shape[:2]
            boxes = np.rint(np.multiply(self.boxes, (height, width, height, width))).astype(int)
            for top, left, bottom, right in boxes:
                pixels[top:bottom, left:right] = 128
        return pixels


def nearest(misses: Iterable[Miss]) -> list[Miss]:
    """Keep the `MOST_MISSES` uncertified images that came closest to being certified, the closest first."""
    return sorted(misses, key=lambda miss: -miss.nearness)[:MOST_MISSES]


def encode_misses(misses: list[Miss]) -> bytes:
    """Encode thumbnails of uncertified images as the contents of a Parquet file."""
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(map(asdict, misses))), buffer)
    return buffer.getvalue()


def read_misses(data: bytes) -> list[Miss]:
    """Decode thumbnails of uncertified images from the contents of the Parquet file that `encode_misses` made."""
    return [Miss(**row) for row in pq.ParquetFile(pa.BufferReader(data)).read().to_pylist()]


def expected_bytes(images: int, size: Size) -> int:
    """Estimate the size of one evaluation's file of thumbnails, assuming that many of its images are not certified."""
    return min(images, MOST_MISSES) * (700 + min(size[0] * size[1], LONGEST_SIDE**2) // 3)

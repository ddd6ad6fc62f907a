"""Small pictures of images that were not certified, so that a report can show them without the data.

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
MOST_MISSES, MOST_OF_A_CHUNK = 64, 8
LONGEST_SIDE = 112


@dataclass(frozen=True)
class Miss:
    image: str
    nearness: float
    """The share of its masked views that were right."""
    prediction: int
    """Under the failing masks."""
    boxes: list[list[float]]
    """The failing masks, in shares of the picture's height and width."""
    jpeg: bytes
    """Unmasked."""

    @classmethod
    def of(cls, image: str, nearness: float, prediction: int, boxes: np.ndarray, pixels: np.ndarray) -> "Miss":
        """From boxes [K, 4] and bytes [3, H, W]."""
        picture, buffer = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        picture.save(buffer, "JPEG", quality=90)
        return cls(image, nearness, prediction, (boxes / (pixels.shape[1:] * 2)).tolist(), buffer.getvalue())

    def pixels(self, masked: bool) -> np.ndarray:
        """Bytes [H, W, 3], with any masks in grey."""
        pixels = np.array(Image.open(io.BytesIO(self.jpeg)))
        boxes = np.rint(np.multiply(self.boxes, pixels.shape[:2] * 2)).astype(int)
        for top, left, bottom, right in boxes if masked else ():
            pixels[top:bottom, left:right] = 128
        return pixels


def nearest(misses: Iterable[Miss]) -> list[Miss]:
    return sorted(misses, key=lambda miss: -miss.nearness)[:MOST_MISSES]


def misses_bytes(misses: list[Miss]) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(map(asdict, misses))), buffer)
    return buffer.getvalue()


def read_misses(data: bytes) -> list[Miss]:
    return [Miss(**row) for row in pq.ParquetFile(pa.BufferReader(data)).read().to_pylist()]


def expected_bytes(images: int, size: Size) -> int:
    """Of a step's file, if the model misses many."""
    return min(images, MOST_MISSES) * (700 + min(size[0] * size[1], LONGEST_SIDE**2) // 3)

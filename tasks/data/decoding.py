"""Converting an opened image file to 8-bit RGB, which means handling its rotation, bit depth and transparency."""

import struct
from contextlib import suppress
from typing import Annotated, Literal

import numpy as np
from PIL import ExifTags, Image
from pydantic import Field

from tasks.core.settings import Rate, Settings

FULL_16_BITS = 65535
White = Annotated[Rate, Field(gt=0)]
Background = Literal["white", "black", "ignore"]

# The rotation or flip for each EXIF orientation. ImageOps.exif_transpose is not used, because it also writes the other
# tags back, and so fails on a photograph with one malformed tag.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the rotation or flip that an image's EXIF data asks for, if any.

    A TIFF always gives None, because Pillow rotates it while loading it.
    """
    if image.format != "TIFF":
        with suppress(SyntaxError, struct.error):  # malformed EXIF data is ignored, as image viewers ignore it
            return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def is_deep(image: Image.Image) -> bool:
    """Return whether an image is greyscale with more than 8 bits per pixel, as integers or floating-point numbers."""
    return image.mode.startswith(("I", "F"))


class Decoding(Settings):
    """The rules by which an image file's pixels become 8-bit RGB."""

    exif: bool = True
    """Rotate or flip the image as its EXIF data says."""
    white: White | None = None
    """The pixel value that means white in a 16-bit or floating-point image. For 16 bits, the default is 65535."""
    background: Background | None = None
    """The colour that shows through transparent pixels. With ignore, or by default, the alpha channel is dropped."""

    def rgb(self, image: Image.Image) -> Image.Image:
        """Return a new 8-bit RGB copy of an image, rotated according to these rules and without its metadata.

        Raises ValueError if the range of the pixels' values is unknown.
        """
        turn = exif_turn(image) if self.exif else None
        if is_deep(image):
            image = self._in_eight_bits(image)
        elif self.background in ("white", "black") and image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image.convert("RGBA"))
        image = image.convert("RGB")
        image.info = {}  # otherwise a second call would rotate it again
        return image if turn is None else image.transpose(turn)

    def _in_eight_bits(self, image: Image.Image) -> Image.Image:
        """Convert a 16-bit or floating-point greyscale image to 8 bits, scaled so that the value `self.white` is 255.

        Pillow's own conversion would clip the values at 255 instead of scaling them.
        """
        if image.mode == "F" and self.white is None:
            raise ValueError("its pixels are floating-point numbers of unknown range, which white: must give")
        white = self.white or FULL_16_BITS
        values = np.asarray(image, np.float64)
        if np.isnan(values).any():
            raise ValueError("some of its pixels are not numbers")
        return Image.fromarray(np.rint(values.clip(0, white) / (white / 255)).astype(np.uint8))

"""Reads image files that belong to no data set, such as those that a deployed model is asked about."""

import io
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from tasks.core.errors import InputError
from tasks.data.decoding import Decoding
from tasks.data.file_listing import IMAGE_ENDINGS, files_under
from tasks.data.source import DECODING_ERRORS
from tasks.data.traits import traits_of_file

_TWELVE_BITS = 1 << 12


def image_files(paths: Iterable[Path]) -> list[Path]:
    """Return the given files, and the images at any depth in the given folders, in order and each of them once."""
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            inside = sorted(files_under(path, IMAGE_ENDINGS))
            if not inside:
                raise InputError(f"{path} holds no images. Their names must end in one of {', '.join(IMAGE_ENDINGS)}.")
            found += [path / name for name in inside]
        elif path.is_file():
            found.append(path)
        else:
            raise InputError(f"there is no file or folder {path}. Check the path.")
    return list(dict.fromkeys(found))


def decoded(content: bytes, decoding: Decoding) -> Image.Image:
    """Decode an image file to 8-bit RGB. Raise `InputError` if it is unreadable, or would come out blank or black."""
    try:
        traits = traits_of_file(content)
        with Image.open(io.BytesIO(content)) as opened:
            image = decoding.rgb(opened)
    except Image.UnidentifiedImageError as error:
        raise InputError("it is empty, or not an image.") from error
    except DECODING_ERRORS as error:
        raise InputError(f"it cannot be read: {error}. Save it again, with 8 bits per channel.") from error
    if traits.ink and decoding.background is None:
        raise InputError("its picture is in the alpha channel, which this model drops. Save it on a background.")
    has_unknown_white = traits.deep_colour or (traits.deep and decoding.white is None)
    if has_unknown_white and 0 < traits.highest < _TWELVE_BITS:
        raise InputError(
            f"its 16-bit values reach only {traits.highest:,.0f}, so this model would see it as black. Save it with 8 "
            "bits per channel."
        )
    return image

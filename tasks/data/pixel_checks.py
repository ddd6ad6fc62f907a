"""Whether a data set's `Decoding` shows its images as they were meant, and which of its rules bear on them."""

from collections.abc import Iterator, Sequence

import numpy as np

from tasks.core.errors import InputError, some
from tasks.core.values import Identity
from tasks.data.decoding import FULL_16_BITS, Decoding


def _examples(keys: Sequence[str], chosen: np.ndarray) -> str:
    return some([keys[row] for row in np.flatnonzero(chosen).tolist()], 2)


def _is_too_dark(highest: np.ndarray) -> bool:
    """Whether 16-bit images with these brightest pixels hold fewer bits: none is half white, or most end at 12 bits."""
    return bool(highest.size and (highest.max() < 1 << 15 or np.median(highest) < 1 << 12))


def check_pixels(decoding: Decoding, keys: Sequence[str], traits: np.ndarray) -> None:
    """Refuse images that would come out black, clipped or blank. `traits` [N] are those of `keys`."""
    if decoding.background is None and traits["ink"].any():
        raise InputError(
            f"{traits['ink'].sum():,} images have their picture in the alpha channel "
            f"({_examples(keys, traits['ink'])}), and would be blank without it. Set background: white or black on the "
            "dataset, for the colour that shows through, or background: ignore to drop the alpha channel all the same."
        )
    colour = traits["deep_colour"]
    if colour.any() and decoding.white != FULL_16_BITS and (decoding.white or _is_too_dark(traits["highest"][colour])):
        raise InputError(
            f"{colour.sum():,} images are in 16-bit colour ({_examples(keys, colour)}), with values up to about "
            f"{traits['highest'][colour].max():,.0f}. Only their upper 8 bits can be read. Convert them to 8 bits or "
            f"to 16-bit grey or, if {FULL_16_BITS} is white in them, say so with white: {FULL_16_BITS} on the dataset."
        )
    deep = traits[traits["deep"] & ~np.isnan(traits["highest"])]
    if decoding.white is not None or not deep.size:
        return
    lowest, highest, floating = deep["lowest"].min(), deep["highest"].max(), deep["floating"].any()
    if floating or lowest < 0 or highest > FULL_16_BITS or _is_too_dark(deep["highest"]):
        likely = 1 if highest <= 1 else 2 ** int(min(highest, 2**32)).bit_length() - 1
        raise InputError(
            f"{len(deep):,} images have {'floating-point' if floating else 'more than 8 bits in their'} pixels "
            f"({_examples(keys, traits['deep'])}), with values from {lowest:g} to {highest:g}, so their range does "
            f"not seem to be 0 to {FULL_16_BITS}. Give the dataset the value that means white, like white: {likely}."
        )


def notes_on_pixels(decoding: Decoding, traits: np.ndarray) -> Iterator[str]:
    """What the user's own settings do to these images, where that loses something."""
    if not decoding.exif and (rotated := traits["rotated"].sum()):
        yield f"the EXIF rotations of {rotated:,} images are ignored"
    if decoding.white and (clipped := ((traits["highest"] > decoding.white) | (traits["lowest"] < 0)).sum()):
        yield f"{clipped:,} images have values outside 0 to {decoding.white:g} (white:), which are clipped"


def rules_that_apply(decoding: Decoding, traits: np.ndarray) -> Identity:
    """The settings of `decoding` that change some of these images' pixels, and so belong in their fingerprint."""
    rules: Identity = {}
    if decoding.exif and traits["rotated"].any():
        rules["exif"] = True
    if decoding.white and traits["floating" if decoding.white == FULL_16_BITS else "deep"].any():
        rules["white"] = decoding.white
    if decoding.background in ("white", "black") and traits["transparent"].any():
        rules["background"] = decoding.background
    return rules

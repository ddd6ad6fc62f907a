"""Checks that a data set's decoding settings suit its images, which may be 16-bit, transparent or rotated."""

from collections.abc import Iterator, Sequence

import numpy as np

from tasks.core.errors import InputError, some
from tasks.core.values import Identity
from tasks.data.decoding import FULL_16_BITS, Decoding


def _examples(keys: Sequence[str], chosen: np.ndarray) -> str:
    return some([keys[row] for row in np.flatnonzero(chosen).tolist()], 2)


def _is_too_dark(highest: np.ndarray) -> bool:
    """Return whether 16-bit images seem to use fewer than 16 bits, given each image's brightest pixel [N].

    That is so if no image reaches half of white, or if most stay within 12 bits.
    """
    return bool(highest.size and (highest.max() < 1 << 15 or np.median(highest) < 1 << 12))


def check_pixels(decoding: Decoding, keys: Sequence[str], traits: np.ndarray) -> None:
    """Raise `InputError` if `decoding` would make some images black, clipped or blank.

    `traits` [N] hold the pixel range and transparency of the images that `keys` name, as `traits_of` returns them.
    """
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
    lowest = deep["lowest"].min()
    highest = deep["highest"].max()
    floating = deep["floating"].any()
    if floating or lowest < 0 or highest > FULL_16_BITS or _is_too_dark(deep["highest"]):
        likely = 1 if highest <= 1 else 2 ** int(min(highest, 2**32)).bit_length() - 1
        raise InputError(
            f"{len(deep):,} images have {'floating-point' if floating else 'more than 8 bits in their'} pixels "
            f"({_examples(keys, traits['deep'])}), with values from {lowest:g} to {highest:g}, so their range does "
            f"not seem to be 0 to {FULL_16_BITS}. Give the dataset the value that means white, like white: {likely}."
        )


def notes_on_pixels(decoding: Decoding, traits: np.ndarray) -> Iterator[str]:
    """Yield a message for each decoding setting that loses information: ignored rotations, or clipped values."""
    rotated = traits["rotated"].sum()
    if rotated and not decoding.exif:
        yield f"the EXIF rotations of {rotated:,} images are ignored"
    if decoding.white:
        clipped = ((traits["highest"] > decoding.white) | (traits["lowest"] < 0)).sum()
        if clipped:
            yield f"{clipped:,} images have values outside 0 to {decoding.white:g} (white:), which are clipped"


def rules_that_apply(decoding: Decoding, traits: np.ndarray) -> Identity:
    """Return those decoding settings (`exif`, `white`, `background`) that change the pixels of at least one image.

    `traits` [N] are the images' measured properties, from `traits_of`. The result goes into the data's fingerprint.
    """
    rules: Identity = {}
    if decoding.exif and traits["rotated"].any():
        rules["exif"] = True
    if decoding.white and traits["floating" if decoding.white == FULL_16_BITS else "deep"].any():
        rules["white"] = decoding.white
    if decoding.background in ("white", "black") and traits["transparent"].any():
        rules["background"] = decoding.background
    return rules

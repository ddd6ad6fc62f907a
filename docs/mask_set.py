"""Draw the manual's picture of a mask set from masksweep's own masks: `python docs/mask_set.py`."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits

from tasks.defences.mask_sets import covering_set

IMAGE_SIDE = 32
PATCH_SIDE = 5
PATCH_BOX = (3, 23, 3 + PATCH_SIDE, 23 + PATCH_SIDE)  # top, left, bottom, right
PAIRS = [(2, 3), (2, 4), (2, 7)]
RED = (213, 40, 40)
GREY = (128, 128, 128)
GREEN = "#009E73"


def patched_digit() -> np.ndarray:
    """Return a handwritten digit [H, W, 3] with a red square where an attacker's patch might be."""
    grey = Image.fromarray((load_digits().images[3] * 255 / 16).astype(np.uint8))
    image = np.array(grey.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC).convert("RGB"))
    return painted(image, np.array([PATCH_BOX]), RED)


def painted(image: np.ndarray, boxes: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    """Return a copy of the image with each of the boxes [K, 4] filled with one colour."""
    image = image.copy()
    for top, left, bottom, right in boxes:
        image[top:bottom, left:right] = colour
    return image


def show(axes: Axes, image: np.ndarray, label: str) -> None:
    """Draw one image above its label, with a green frame if none of the patch is visible."""
    axes.imshow(image)
    axes.set(xticks=[], yticks=[], xlabel=label)
    if not (image == RED).all(axis=2).any():
        axes.spines[:].set(color=GREEN, linewidth=4)


def main() -> None:
    """Write mask-set.png beside this script."""
    matplotlib.rcParams.update({"font.size": 10, "figure.titlesize": 11, "figure.titleweight": "bold"})
    masks = covering_set((IMAGE_SIDE, IMAGE_SIDE), (PATCH_SIDE, PATCH_SIDE), 3)
    image = patched_digit()
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    original, singles, pairs = figure.subfigures(1, 3, squeeze=False, width_ratios=[1, 1.7, 1], wspace=0.05)[0]

    original.suptitle(f"A {IMAGE_SIDE} px image with\na {PATCH_SIDE} px patch (red)")
    show(original.subplots(), image, "The patch could be anywhere")

    singles.suptitle(f"The 3x3 set of {masks.mask[0]} px masks (grey).\nOne always hides the patch (green)")
    for number, axes in enumerate(singles.subplots(*masks.shape).flat):
        show(axes, painted(image, masks.boxes[[number]], GREY), f"mask {number}")

    pairs.suptitle(f"A certificate checks all\n{masks.pairs} pairs. Here are three")
    for (first, second), axes in zip(PAIRS, pairs.subplots(len(PAIRS), 1), strict=True):
        show(axes, painted(image, masks.boxes[[first, second]], GREY), f"masks {first} and {second}")

    figure.savefig(Path(__file__).with_name("mask-set.png"), dpi=110)


if __name__ == "__main__":
    main()

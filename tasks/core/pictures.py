"""Small PNG pictures for reports, which show the masked images that a model saw and where it attended."""

import io

import numpy as np
from PIL import Image

from tasks.core.sizes import Size

MIN_SIDE = 128  # smaller images are enlarged until their longer side has at least this many pixels
GAP = 4  # white pixels between images


def contact_sheet(images: np.ndarray) -> bytes:
    """Lay images out in a grid, and return the picture as PNG bytes. Small images are enlarged.

    `images` are uint8, either one row [columns, 3, H, W] or several [rows, columns, 3, H, W].
    """
    grid = images if images.ndim == 5 else images[None]
    zoom = -(-MIN_SIDE // max(grid.shape[3:]))
    grid = grid.repeat(zoom, axis=3).repeat(zoom, axis=4)
    grid = np.pad(grid, ((0, 0), (0, 0), (0, 0), (0, GAP), (0, GAP)), constant_values=255)
    rows, columns, _, height, width = grid.shape
    buffer = io.BytesIO()
    sheet = grid.transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, 3)
    Image.fromarray(sheet[:-GAP, :-GAP]).save(buffer, "PNG")
    return buffer.getvalue()


def tiles_of(sheet: Image.Image, size: Size) -> np.ndarray | None:
    """Cut a grid of images that `contact_sheet` made back into separate images [rows, columns, H, W, 3].

    `size` is the (height, width) of the original images. `contact_sheet` enlarges small images, and they are returned
    at that larger size. Returns None if the grid does not divide into such images.
    """
    zoom = -(-MIN_SIDE // max(size))
    height, width = (zoom * side + GAP for side in size)
    pixels = np.pad(np.asarray(sheet.convert("RGB")), ((0, GAP), (0, GAP), (0, 0)))
    if pixels.shape[0] % height or pixels.shape[1] % width:
        return None
    return pixels.reshape(-1, height, pixels.shape[1] // width, width, 3).swapaxes(1, 2)[:, :, :-GAP, :-GAP]


def picked_views(images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Draw masks in grey on uint8 images [N, 3, H, W], and return the pictures [views, N, 3, H, W].

    `boxes` [N, views, masks, 4] are the masks of each view, which is one masked copy of an image.
    """
    views = np.repeat(images[None], boxes.shape[1], axis=0)
    for image, view, mask in np.ndindex(boxes.shape[:3]):
        top, left, bottom, right = boxes[image, view, mask].clip(min=0)
        views[view, image, :, top:bottom, left:right] = 128
    return views


def attention_grid(attention: np.ndarray) -> bytes:
    """Plot attention maps [blocks, heads, h, w] in a grid, each on its own colour scale, and return PNG bytes."""
    from matplotlib.figure import Figure

    blocks, heads = attention.shape[:2]
    figure = Figure(figsize=(0.62 * blocks + 0.7, 0.62 * heads + 0.5), dpi=130, layout="constrained")
    axes = figure.subplots(heads, blocks, squeeze=False)
    for (head, block), axis in np.ndenumerate(axes):
        axis.imshow(attention[block, head], cmap="viridis", vmin=0)
        axis.set(xticks=[], yticks=[])
        if head == 0:
            axis.set_title(f"block {block + 1}", fontsize=7)
        if block == 0:
            axis.set_ylabel(f"head {head}", fontsize=7)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()

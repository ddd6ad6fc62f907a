"""The published methods, written as simply as possible: the baseline for benchmarks and the reference for tests.

They use eager float32, the default memory layout, and one forward call for each mask pair or candidate.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from tasks.core.sizes import Size


@torch.no_grad()
def forward(model: nn.Module, images: torch.Tensor, boxes: Iterable[Any], fill: float = 0.0) -> torch.Tensor:
    """Return the model's logits [N, classes] with the same boxes blanked in every image."""
    views = images.clone(memory_format=torch.contiguous_format)
    for top, left, bottom, right in boxes:
        views[:, :, top:bottom, left:right] = fill
    return model(views)


def training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray
) -> float:
    """Take one optimiser step on the mean loss of every image under each set of boxes [views, masks, 4]."""
    views = images.repeat(len(boxes), 1, 1, 1)
    for number, view_boxes in enumerate(boxes):
        for top, left, bottom, right in view_boxes:
            views[number * len(images) : (number + 1) * len(images), :, top:bottom, left:right] = 0
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(views), torch.as_tensor(np.tile(labels, len(boxes)), device=images.device))
    loss.backward()
    optimizer.step()
    return loss.item()


def tables(model: nn.Module, images: torch.Tensor, boxes: np.ndarray) -> np.ndarray:
    """Return each image's predicted class [N, M, M] under every pair of the masks [M, 4]."""
    out = np.zeros((len(images), len(boxes), len(boxes)), int)
    for i in range(len(boxes)):
        for j in range(i, len(boxes)):
            out[:, i, j] = out[:, j, i] = forward(model, images, [boxes[i], boxes[j]]).argmax(1).cpu().numpy()
    return out


def defended(table: np.ndarray) -> int:
    """Return the double-masking prediction for one image, from its table [M, M] of two-mask predictions."""
    votes = Counter(table.diagonal().tolist())
    majority = max(votes, key=lambda label: (votes[label], label))
    for i, row in enumerate(table):
        if row[i] != majority and len(set(row.tolist())) == 1:
            return int(row[i])
    return majority


def cascade_label(
    logits: Callable[[list[Any]], torch.Tensor], grid: np.ndarray, masks: Iterable[int], threshold: float
) -> int:
    """Return the cascade's label for one set of masks of a grid [rows, columns, 4], numbered row by row.

    `logits` gives the model's logits [classes] for the image with a list of boxes hidden.
    """
    sides = [1]  # how many of the finest masks a box spans, at each level
    while min(-(-count // sides[-1]) for count in grid.shape[:2]) >= 5:
        sides.append(2 * sides[-1])
    for side in reversed(sides):
        boxes = []
        for mask in masks:
            row, column = (place // side * side for place in divmod(mask, grid.shape[1]))
            group = grid[row : row + side, column : column + side].reshape(-1, 4)
            boxes.append((*group[:, :2].min(axis=0), *group[:, 2:].max(axis=0)))
        scores = logits(boxes).softmax(dim=0)
        if float(scores.max()) >= threshold:
            break
    return int(scores.argmax())


def safe_positions(table: np.ndarray, label: int, boxes: np.ndarray, image: Size, patch: Size) -> np.ndarray:
    """Flag the patch corners [top, left] under some mask whose whole row of the table [M, M] is the true label."""
    safe = np.zeros((image[0] - patch[0] + 1, image[1] - patch[1] + 1), bool)
    for y, x in np.ndindex(safe.shape):
        for row, (top, left, bottom, right) in zip(table, boxes, strict=True):
            if top <= y and left <= x and y + patch[0] <= bottom and x + patch[1] <= right and (row == label).all():
                safe[y, x] = True
    return safe


def _tokens(model: Any, image: torch.Tensor, boxes: Iterable[Any], fill: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a masked image's ViT tokens [1, prefix + tokens, D], and flags [rows, columns] of fully hidden ones."""
    view = image.clone()
    hidden = torch.zeros(image.shape[1:])
    for top, left, bottom, right in boxes:
        view[:, top:bottom, left:right] = fill
        hidden[top:bottom, left:right] = 1
    gone = nn.functional.avg_pool2d(hidden[None], model.patch_embed.patch_size)[0] == 1
    return model._pos_embed(model.patch_embed(view[None])), gone


def dropped(model: Any, image: torch.Tensor, boxes: Iterable[Any], fill: float = 0.0) -> torch.Tensor:
    """Return a timm ViT's logits for one image [C, H, W], computed without the tokens that the boxes hide."""
    tokens, gone = _tokens(model, image, boxes, fill)
    kept = torch.cat([torch.ones(model.num_prefix_tokens, dtype=torch.bool), ~gone.flatten()])
    return model.forward_head(model.norm(model.blocks(model.norm_pre(tokens[:, kept]))))[0]


def windowed(
    model: Any, image: torch.Tensor, boxes: Iterable[Any], window: tuple[int, int], local: int
) -> torch.Tensor:
    """Return a windowed ViT's logits for one image [C, H, W], computed without the windows that the boxes hide.

    `model` is a plain timm ViT with a class token. Its first `local` blocks run on one window at a time.
    """
    tokens, gone = _tokens(model, image, boxes, 0.0)
    grid = tokens[0, 1:].unflatten(0, gone.shape)
    windows = []
    for top in range(0, gone.shape[0], window[0]):
        for left in range(0, gone.shape[1], window[1]):
            area = np.s_[top : top + window[0], left : left + window[1]]
            if not gone[area].all():
                sequence = torch.cat([model.cls_token, grid[area].flatten(0, 1)[None]], dim=1)
                windows.append(model.blocks[:local](model.norm_pre(sequence))[0])
    if local == len(model.blocks):
        read = slice(1) if model.global_pool == "token" else slice(1, None)
        logits = [model.head(model.fc_norm(model.norm(sequence[read]))).mean(dim=0) for sequence in windows]
        return torch.stack(logits).mean(dim=0)
    class_token = torch.stack([sequence[:1] for sequence in windows]).mean(dim=0)
    joined = torch.cat([class_token, *(sequence[1:] for sequence in windows)])
    return model.forward_head(model.norm(model.blocks[local:](joined[None])))[0]

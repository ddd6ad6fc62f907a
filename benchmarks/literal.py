"""The published methods, written literally: the baseline for benchmarks and the reference for tests.

Eager float32, the default memory layout, no gradients, and one forward call for each mask pair or candidate.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn


@torch.no_grad()
def forward(model: nn.Module, images: torch.Tensor, boxes: Iterable[Any], fill: float = 0.0) -> torch.Tensor:
    """Logits [N, classes] with the same boxes blanked in every image."""
    views = images.clone(memory_format=torch.contiguous_format)
    for top, left, bottom, right in boxes:
        views[:, :, top:bottom, left:right] = fill
    return model(views)


def training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray
) -> float:
    """One update on the mean loss of every image under each view's boxes [views, masks, 4]."""
    views = images.repeat(len(boxes), 1, 1, 1)
    for number, own in enumerate(boxes):
        for top, left, bottom, right in own:
            views[number * len(images) : (number + 1) * len(images), :, top:bottom, left:right] = 0
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(views), torch.as_tensor(np.tile(labels, len(boxes)), device=images.device))
    loss.backward()
    optimizer.step()
    return loss.item()


def tables(model: nn.Module, images: torch.Tensor, boxes: np.ndarray) -> np.ndarray:
    """Predictions [N, M, M] under every pair of masks."""
    out = np.zeros((len(images), len(boxes), len(boxes)), int)
    for i in range(len(boxes)):
        for j in range(i, len(boxes)):
            out[:, i, j] = out[:, j, i] = forward(model, images, [boxes[i], boxes[j]]).argmax(1).cpu().numpy()
    return out


def defended(table: np.ndarray) -> int:
    votes = Counter(table.diagonal().tolist())
    majority = max(votes, key=lambda label: (votes[label], label))
    for i, row in enumerate(table):
        if row[i] != majority and len(set(row.tolist())) == 1:
            return int(row[i])
    return majority

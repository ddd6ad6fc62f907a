"""Grad-CAM (Selvaraju et al.) at a CNN's last stage, or at the tokens that enter a transformer's last block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tasks.core.boxes import blank
from tasks.core.devices import true_float32, upload
from tasks.core.errors import InputError
from tasks.core.memory import BatchSize
from tasks.core.sizes import image_size
from tasks.models.anatomy import Stages, stages_of
from tasks.models.modes import evaluating
from tasks.models.tokens import by_count
from tasks.models.windows import WindowedViT
from tasks.scoring.dropping import TokenScorer
from tasks.scoring.fast_paths import batch_size_for
from tasks.scoring.scorer import ViewScorer

UNKNOWN_LAYOUT = "Grad-CAM knows the last stage only of timm's ViT, Swin, ResNet, ResNetV2, RegNet and ConvNeXt"


def grad_cam(scorer: ViewScorer, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
    """Maps [N, H, W] for the true labels of images [N, C, H, W] under boxes [N, K, 4]."""
    scorer.passes += len(images)
    images, targets = upload(images, scorer.device), upload(labels, scorer.device)

    def one_batch(part: slice) -> torch.Tensor:
        if isinstance(scorer, TokenScorer):
            return _with_tokens_dropped(scorer, images[part], targets[part], boxes[part])
        return _painted(
            scorer.model, blank(images[part], upload(boxes[part], scorer.device), scorer.fill), targets[part]
        )

    with evaluating(scorer.model), _frozen(scorer.model), torch.enable_grad(), true_float32():
        maps = torch.cat(list(BatchSize(batch_size_for(images)).over(len(images), one_batch)))
    return F.interpolate(maps[:, None], image_size(images), mode="bilinear")[:, 0]


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """So that nothing is kept for a backward pass until the site."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_()


def _gradient(logits: torch.Tensor, labels: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), features)[0]


def _weighted(features: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """[N, positions] from two of [N, positions, channels]."""
    return (features.detach() * gradient.mean(dim=1, keepdim=True)).sum(dim=2).relu()


def _last_map(stages: Stages, views: torch.Tensor) -> tuple[int, torch.Tensor]:
    """The last site and its features. Where a small input leaves one position, which points nowhere, an earlier one."""
    site, features = 1, stages.run(views, 0, 1)
    while site < stages.sites:
        following = stages.run(features, site, site + 1)
        if following.numel() == len(views) * following.shape[1 if stages.layout == "channels_first" else -1]:
            break
        site, features = site + 1, following
    return site, features


def _painted(model: Any, views: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if (stages := stages_of(model)) is None:
        raise InputError(f"{UNKNOWN_LAYOUT}. Choose another strategy than gutout.")
    site, features = _last_map(stages, views.contiguous())
    both = features, _gradient(stages.run(features.requires_grad_(), site), labels, features)
    if stages.layout == "tokens":
        grid = model.patch_embed.dynamic_feat_size(image_size(views))
        return _weighted(*(tensor[:, stages.prefix_tokens :] for tensor in both)).unflatten(1, grid)
    features, gradient = (tensor.movedim(1, 3) if stages.layout == "channels_first" else tensor for tensor in both)
    return _weighted(features.flatten(1, 2), gradient.flatten(1, 2)).unflatten(1, features.shape[1:3])


def _with_tokens_dropped(
    scorer: TokenScorer, images: torch.Tensor, labels: torch.Tensor, boxes: np.ndarray
) -> torch.Tensor:
    """A token that has been dropped gets 0."""
    model: Any = scorer.model
    rows, columns = model.patch_embed.dynamic_feat_size(size := image_size(images))
    tokens = model.window_tokens(size) if isinstance(model, WindowedViT) else np.arange(rows * columns)[:, None]
    maps, entering = torch.zeros(len(images) * rows * columns, device=scorer.device), []
    with model.blocks[-1].register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0].requires_grad_())):
        for views, units in by_count(scorer.remaining(images, boxes)[0]):
            logits, features = scorer.with_gradients(images, views, boxes[views]), entering.pop()
            both = features, _gradient(logits, labels[upload(views, scorer.device)], features)
            patches = (t[:, model.num_prefix_tokens :].reshape(len(views), -1, t.shape[2]) for t in both)
            places = views[:, None] * rows * columns + tokens[units].reshape(len(views), -1)
            maps[upload(places, scorer.device)] = _weighted(*patches)
    return maps.view(len(images), rows, columns)

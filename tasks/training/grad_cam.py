"""Grad-CAM saliency maps (Selvaraju et al.), at a CNN's last stage or at the input of a transformer's last block."""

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
from tasks.models.modes import evaluating, without_parameter_gradients
from tasks.models.tokens import group_by_kept_count
from tasks.models.windows import WindowedViT
from tasks.scoring.fast_paths import batch_size_for
from tasks.scoring.scorer import ViewScorer
from tasks.scoring.token_scorers import TokenScorer

UNKNOWN_LAYOUT = "Grad-CAM knows the last stage only of timm's ViT, Swin, ResNet, ResNetV2, RegNet and ConvNeXt"


def grad_cam(scorer: ViewScorer, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
    """Return Grad-CAM maps [N, H, W] for the true labels of images [N, C, H, W], masked by boxes [N, masks, 4]."""
    scorer.passes += len(images)
    model = scorer.model
    images = upload(images, scorer.device)
    targets = upload(labels, scorer.device)

    def maps_of(part: slice) -> torch.Tensor:
        if isinstance(scorer, TokenScorer):
            return _maps_with_tokens_dropped(scorer, images[part], targets[part], boxes[part])
        views = blank(images[part], upload(boxes[part], scorer.device), scorer.fill)
        return _maps_with_masks_filled(model, views, targets[part])

    with evaluating(model), without_parameter_gradients(model), torch.enable_grad(), true_float32():
        maps = torch.cat(list(BatchSize(batch_size_for(images)).over(len(images), maps_of)))
    return F.interpolate(maps[:, None], image_size(images), mode="bilinear")[:, 0]


def _label_gradient(logits: torch.Tensor, labels: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return the gradient of each image's true-class logit with respect to its features."""
    return torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), features)[0]


def _saliency(features: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Combine features and their gradient, each [N, positions, channels], into Grad-CAM's scores [N, positions]."""
    return (features.detach() * gradient.mean(dim=1, keepdim=True)).sum(dim=2).relu()


def _last_feature_map(stages: Stages, views: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Return the index and the features of the model's last stage that has more than one spatial position.

    With a small input, the last stages may shrink to a single position, which cannot show where anything is.
    """
    channel_axis = 1 if stages.layout == "channels_first" else -1
    site = 1
    features = stages.run(views, 0, 1)
    while site < stages.sites:
        following = stages.run(features, site, site + 1)
        if following.numel() == len(views) * following.shape[channel_axis]:
            break
        site += 1
        features = following
    return site, features


def _maps_with_masks_filled(model: Any, views: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return coarse Grad-CAM maps [N, rows, columns] for images whose masks are already filled with a colour."""
    stages = stages_of(model)
    if stages is None:
        raise InputError(f"{UNKNOWN_LAYOUT}. Choose a strategy other than gutout.")
    site, features = _last_feature_map(stages, views.contiguous())
    logits = stages.run(features.requires_grad_(), site)
    gradient = _label_gradient(logits, labels, features)
    if stages.layout == "tokens":
        grid = model.patch_embed.dynamic_feat_size(image_size(views))
        prefix = stages.prefix_tokens
        return _saliency(features[:, prefix:], gradient[:, prefix:]).unflatten(1, grid)
    if stages.layout == "channels_first":
        features = features.movedim(1, 3)
        gradient = gradient.movedim(1, 3)
    return _saliency(features.flatten(1, 2), gradient.flatten(1, 2)).unflatten(1, features.shape[1:3])


def _maps_with_tokens_dropped(
    scorer: TokenScorer, images: torch.Tensor, labels: torch.Tensor, boxes: np.ndarray
) -> torch.Tensor:
    """Return coarse Grad-CAM maps [N, rows, columns] for a ViT that drops masked tokens. A dropped token scores 0."""
    model: Any = scorer.model
    size = image_size(images)
    rows, columns = model.patch_embed.dynamic_feat_size(size)
    # Masks drop units, which are windows of tokens or single tokens.
    unit_tokens = model.window_tokens(size) if isinstance(model, WindowedViT) else np.arange(rows * columns)[:, None]
    maps = torch.zeros(len(images) * rows * columns, device=scorer.device)
    last_block_inputs = []

    def record_input(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        last_block_inputs.append(inputs[0].requires_grad_())

    def patch_tokens(tokens: torch.Tensor, view_count: int) -> torch.Tensor:
        return tokens[:, model.num_prefix_tokens :].reshape(view_count, -1, tokens.shape[2])

    with model.blocks[-1].register_forward_pre_hook(record_input):
        for views, units in group_by_kept_count(scorer.remaining(images, boxes)[0]):
            logits = scorer.with_gradients(images, views, boxes[views])
            features = last_block_inputs.pop()
            gradient = _label_gradient(logits, labels[upload(views, scorer.device)], features)
            saliency = _saliency(patch_tokens(features, len(views)), patch_tokens(gradient, len(views)))
            places = views[:, None] * rows * columns + unit_tokens[units].reshape(len(views), -1)
            maps[upload(places, scorer.device)] = saliency
    return maps.view(len(images), rows, columns)

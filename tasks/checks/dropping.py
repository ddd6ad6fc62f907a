"""Checks of the masks that drop a ViT's tokens or windows, through the fast paths that a sweep would take."""

import copy

import numpy as np
import torch

from tasks.checks.findings import CheckFailed
from tasks.checks.scoring import HALF_TOLERANCE, require_paths
from tasks.checks.specimens import PATCH, SIZE, plainly_masked, specimen
from tasks.defences.mask_sets import covering_set
from tasks.models.windows import windowed
from tasks.scoring.dropping import SHARED_WINDOWS, scorer_for
from tasks.scoring.fast_paths import TOLERANCE, Techniques
from tasks.scoring.fusing import FUSED

GRADIENT_TOLERANCE = 1e-2  # of the largest gradient; a card may take convolutions' gradients in TensorFloat-32


def check_dropping(device: torch.device, mixed: bool, windows: str | None = None) -> str:
    """Compare every two-mask view's logits with the CPU's, taken one view at a time. In float32, gradients too."""
    case, name = specimen("tokens", images=2), "windows" if windows else "dropped tokens"
    model = windowed(case.model, windows, local_blocks=1) if windows else case.model
    plain = scorer_for(model, drop=True, techniques=Techniques(fuse=False, reuse=False, class_token=False))
    masks_per_side = 6 if windows else 3  # with 3, two masks hide every window, and then none is shared
    boxes = covering_set(SIZE, PATCH, masks_per_side, plain.unit(SIZE)).boxes
    image, first, second = np.indices((len(case.images), len(boxes), len(boxes))).reshape(3, -1)
    pairs = boxes[np.stack([first, second], axis=1)]
    views = plainly_masked(case.images[image], pairs)
    alone = np.zeros(1, int)
    expected = torch.cat(
        [plain.with_gradients(view[None], alone, own[None]) for view, own in zip(views, pairs, strict=True)]
    )

    on_device = copy.deepcopy(model).to(device)
    scorer = scorer_for(on_device, drop=True, mixed=mixed, techniques=Techniques(batch_size=16))
    found = torch.cat([group.score(image, first, second) for group in scorer.groups(case.images, boxes)])
    error = _relative_error(found, expected)
    if not error <= (HALF_TOLERANCE if mixed else TOLERANCE):
        raise CheckFailed(f"with {name}, the logits differ from the plain CPU's by {error:.1e} of the largest")
    require_paths(scorer, {FUSED, SHARED_WINDOWS} if windows else {FUSED})
    if not mixed:
        found = scorer.with_gradients(case.images.to(device), image, pairs)
        if not _relative_error(_gradient(found, on_device), _gradient(expected, model)) <= GRADIENT_TOLERANCE:
            raise CheckFailed(f"with {name}, the gradients differ from the plain CPU's")
    return f"{name} within {error:.0e}"


def _gradient(logits: torch.Tensor, model: torch.nn.Module) -> torch.Tensor:
    """Of the first layer, which every other layer's gradient passes through."""
    return torch.autograd.grad(logits.square().mean(), model.get_parameter("patch_embed.proj.weight"))[0]


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected.detach()
    return float((found.detach().cpu() - expected).abs().max() / expected.abs().max())

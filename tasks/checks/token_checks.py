"""Device checks of masks that drop a vision transformer's tokens or windows, with a sweep's optimisations."""

import copy

import numpy as np
import torch

from tasks.checks.findings import CheckFailed
from tasks.checks.scoring_checks import HALF_TOLERANCE, require_paths
from tasks.checks.specimens import PATCH, SIZE, plainly_masked, specimen
from tasks.defences.mask_sets import covering_set
from tasks.models.windows import windowed
from tasks.scoring.fast_paths import TOLERANCE, Techniques
from tasks.scoring.token_scorers import SHARED_WINDOWS, scorer_for
from tasks.scoring.twins import FUSED

GRADIENT_TOLERANCE = 1e-2  # of the largest gradient; a GPU may compute convolutions' gradients in TensorFloat-32


def check_dropping(device: torch.device, mixed: bool, windows: str | None = None) -> str:
    """Check that a small ViT that drops its masked tokens gives the same logits on `device` as on the CPU.

    If `windows` is given, like "12x1", the ViT drops whole windows of that many tokens. Unless `mixed` turns on mixed
    precision, gradients are compared too. Returns a line of text with the largest difference in the logits, or raises
    `CheckFailed`.
    """
    case = specimen("tokens", images=2)
    name = "windows" if windows else "dropped tokens"
    model = windowed(case.model, windows, local_blocks=1) if windows else case.model
    plain = scorer_for(model, drop=True, techniques=Techniques(fuse=False, reuse=False, class_token=False))
    masks_per_side = 6 if windows else 3  # with 3, two masks hide every window, and then none is shared
    boxes = covering_set(SIZE, PATCH, masks_per_side, plain.unit(SIZE)).boxes
    image, first, second = np.indices((len(case.images), len(boxes), len(boxes))).reshape(3, -1)
    pairs = boxes[np.stack([first, second], axis=1)]
    views = plainly_masked(case.images[image], pairs)
    alone = np.zeros(1, int)
    expected = torch.cat(
        [plain.with_gradients(view[None], alone, pair[None]) for view, pair in zip(views, pairs, strict=True)]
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
    """Return the gradient of the mean squared logit with respect to the weights of a ViT's first layer.

    That gradient passes through every later layer, so it tests the whole backward pass.
    """
    return torch.autograd.grad(logits.square().mean(), model.get_parameter("patch_embed.proj.weight"))[0]


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference between two tensors, as a share of the largest expected value."""
    expected = expected.detach()
    return float((found.detach().cpu() - expected).abs().max() / expected.abs().max())

"""Device checks of certification and of the mask search, with the optimisations that a sweep would use."""

import copy
import os
import shutil

import numpy as np
import torch
import torch.nn.functional as F

from tasks.checks.findings import CheckFailed, CheckWarning
from tasks.checks.specimens import Specimen, plainly_masked, specimen
from tasks.defences.double_masking import DoubleMasking
from tasks.scoring.fast_paths import TOLERANCE, Techniques
from tasks.scoring.scorer import COMPILED, REUSE, ViewScorer
from tasks.scoring.twins import CLASS_TOKEN, FUSED
from tasks.training.search import grid_pair, search

HALF_TOLERANCE = 0.05  # of the largest logit; bfloat16 stays some five times under it


@torch.no_grad()
def _plain_logits(case: Specimen) -> torch.Tensor:
    """Return reference logits [images, masks, masks, classes] for each of a test case's images under each mask pair.

    They are computed on the CPU, without any of masksweep's optimisations.
    """
    shape = (len(case.images), len(case.masks), len(case.masks))
    image, first, second = np.indices(shape).reshape(3, -1)
    views = plainly_masked(case.images[image], case.masks.boxes[np.stack([first, second], axis=1)])
    return case.model(views).unflatten(0, shape)


def require_paths(scorer: ViewScorer, paths: set[str]) -> None:
    """Raise `CheckFailed` unless all of the named optimisations were used in running the model on masked images."""
    missing = sorted(paths - scorer.fast_paths())
    if missing:
        cause = scorer.dropped.get(missing[0], "it did not agree with the plain model")
        raise CheckFailed(f"scoring dropped {missing[0]}: {cause}")


def _expected_paths(family: str, device: torch.device, mixed: bool) -> set[str]:
    """Return the names of the optimisations that a model family should get on this device and in this precision."""
    if family == "ViT":
        return {FUSED, CLASS_TOKEN}
    return {FUSED} if mixed or device.type == "mps" else {FUSED, REUSE}


def check_certificates(family: str, device: torch.device, mixed: bool, compiled: bool = False) -> str:
    """Check that certifying a small test model on `device` gives the same predictions and logits as a plain CPU run.

    `family` is "ViT" or "CNN", and `mixed` turns on mixed precision. Returns a line of text with the largest difference
    in the logits, or raises `CheckFailed`.
    """
    case = specimen(family)
    plain = _plain_logits(case)
    scale = float(plain.abs().max())
    techniques = Techniques(reuse=not compiled, compile=compiled, batch_size=16)
    scorer = ViewScorer(copy.deepcopy(case.model).to(device), mixed=mixed, techniques=techniques)
    certificates = DoubleMasking(case.masks.boxes).certify(scorer, case.images, case.labels, exhaustive=True)
    tables = np.array([certificate.table for certificate in certificates])
    top = plain.topk(2)
    clear = (top.values[..., 0] - top.values[..., 1] > 2 * TOLERANCE * scale).numpy()
    wrong = int((tables != top.indices[..., 0].numpy())[clear].sum())
    if wrong:
        raise CheckFailed(f"{wrong} of the {family}'s {tables.size} masked predictions differ from the plain CPU's")
    error = 0.0
    for group in scorer.groups(case.images, case.masks.boxes):
        views = np.indices((len(group), len(case.masks), len(case.masks))).reshape(3, -1)
        differences = group.score(*views).cpu() - plain[group.members].flatten(0, 2)
        error = max(float(differences.abs().max()) / scale, error)
    if not error <= (HALF_TOLERANCE if mixed else TOLERANCE):
        raise CheckFailed(f"the {family}'s logits differ from the plain CPU's by {error:.1e} of the largest")
    require_paths(scorer, {COMPILED} if compiled else _expected_paths(family, device, mixed))
    return f"{family} logits within {error:.0e} ({', '.join(sorted(scorer.fast_paths()))})"


def check_search(family: str, device: torch.device, mixed: bool) -> str:
    """Check that searching on `device` finds each test image's highest-loss pair of masks, as the CPU computes it.

    The model's weights are changed just before the search, as in training, to catch any use of stale weights. Returns a
    line of text that says how far the chosen pairs fall short of the highest loss, or raises `CheckFailed`.
    """
    case = specimen(family)
    model = copy.deepcopy(case.model).to(device)
    scorer = ViewScorer(model, mixed=mixed, guard=False, techniques=Techniques(reuse=True, batch_size=16))
    scorer.prepare(case.images)
    with torch.no_grad():
        for parameter in (*model.parameters(), *case.model.parameters()):
            parameter.mul_(-1 if parameter.ndim > 1 else 1.1)
    scorer.refresh()
    picks = search(scorer, case.images, case.labels, case.masks.boxes, lambda losses: grid_pair(losses, case.masks))
    plain = _plain_logits(case)
    every_image = np.arange(len(picks))
    losses = -F.log_softmax(plain, dim=-1)[every_image, :, :, case.labels].numpy()
    shortfall = (losses.max(axis=(1, 2)) - losses[every_image, picks[:, 0], picks[:, 1]]).max()
    if shortfall > 2 * (HALF_TOLERANCE if mixed else TOLERANCE) * float(plain.abs().max()):
        raise CheckFailed(f"the {family}'s search picks masks whose loss is {shortfall:.2g} below the worst pair's")
    require_paths(scorer, _expected_paths(family, device, mixed))
    return f"{family} within {shortfall:.0e} of the worst loss"


def check_compiling(family: str, device: torch.device, mixed: bool) -> str:
    """Check certification with `torch.compile` on the device. A missing C++ compiler gives only a warning."""
    try:
        return check_certificates(family, device, mixed, compiled=True)
    except CheckFailed as failure:
        compiler = os.environ.get("CXX") or "g++"
        if shutil.which(compiler) or f"dropped {COMPILED}" not in str(failure):
            raise
        raise CheckWarning(
            f"there is no C++ compiler ({compiler}), so long certifications on a GPU may run uncompiled: more slowly, "
            "with the same results. Install g++, or set CXX."
        ) from failure

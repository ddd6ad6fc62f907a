"""Certificates and searches through the fast paths that a sweep would take on a device."""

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
from tasks.scoring.fusing import CLASS_TOKEN, FUSED
from tasks.scoring.scorer import COMPILED, REUSE, ViewScorer
from tasks.training.search import grid_pair, search

HALF_TOLERANCE = 0.05  # of the largest logit; bfloat16 stays some five times under it


@torch.no_grad()
def _plain_logits(case: Specimen) -> torch.Tensor:
    """[N, M, M, classes]"""
    shape = (len(case.images), len(case.masks), len(case.masks))
    image, first, second = np.indices(shape).reshape(3, -1)
    views = plainly_masked(case.images[image], case.masks.boxes[np.stack([first, second], axis=1)])
    return case.model(views).unflatten(0, shape)


def require_paths(scorer: ViewScorer, paths: set[str]) -> None:
    for path in sorted(paths - scorer.fast_paths()):
        raise CheckFailed(
            f"scoring dropped {path}: {scorer.dropped.get(path, 'it did not agree with the plain model')}"
        )


def _paths(family: str, device: torch.device, mixed: bool) -> set[str]:
    if family == "ViT":
        return {FUSED, CLASS_TOKEN}
    return {FUSED} if mixed or device.type == "mps" else {FUSED, REUSE}


def check_certificates(family: str, device: torch.device, mixed: bool, compiled: bool = False) -> str:
    case = specimen(family)
    plain, scale = (logits := _plain_logits(case)), float(logits.abs().max())
    techniques = Techniques(reuse=not compiled, compile=compiled, batch_size=16)
    scorer = ViewScorer(copy.deepcopy(case.model).to(device), mixed=mixed, techniques=techniques)
    tables = np.array(
        [
            found.table
            for found in DoubleMasking(case.masks.boxes).certify(scorer, case.images, case.labels, exhaustive=True)
        ]
    )
    top = plain.topk(2)
    clear = (top.values[..., 0] - top.values[..., 1] > 2 * TOLERANCE * scale).numpy()
    if wrong := int((tables != top.indices[..., 0].numpy())[clear].sum()):
        raise CheckFailed(f"{wrong} of the {family}'s {tables.size} masked predictions differ from the plain CPU's")
    error = 0.0
    for group in scorer.groups(case.images, case.masks.boxes):
        views = np.indices((len(group), len(case.masks), len(case.masks))).reshape(3, -1)
        error = max(float((group.score(*views).cpu() - plain[group.members].flatten(0, 2)).abs().max()) / scale, error)
    if not error <= (HALF_TOLERANCE if mixed else TOLERANCE):
        raise CheckFailed(f"the {family}'s logits differ from the plain CPU's by {error:.1e} of the largest")
    require_paths(scorer, {COMPILED} if compiled else _paths(family, device, mixed))
    return f"{family} logits within {error:.0e} ({', '.join(sorted(scorer.fast_paths()))})"


def check_search(family: str, device: torch.device, mixed: bool) -> str:
    """The weights change after the scorer has been set up, as they do in a training."""
    case = specimen(family)
    model = copy.deepcopy(case.model).to(device)
    scorer = ViewScorer(model, mixed=mixed, guard=False, techniques=Techniques(reuse=True, batch_size=16))
    scorer.prepare(case.images)
    with torch.no_grad():
        for parameter in (*model.parameters(), *case.model.parameters()):
            parameter.neg_() if parameter.ndim > 1 else parameter.mul_(1.1)
    scorer.refresh()
    picks = search(scorer, case.images, case.labels, case.masks.boxes, lambda losses: grid_pair(losses, case.masks))
    plain, everyone = _plain_logits(case), np.arange(len(picks))
    losses = -F.log_softmax(plain, dim=-1)[everyone, :, :, case.labels].numpy()
    shortfall = (losses.max(axis=(1, 2)) - losses[everyone, picks[:, 0], picks[:, 1]]).max()
    if shortfall > 2 * (HALF_TOLERANCE if mixed else TOLERANCE) * float(plain.abs().max()):
        raise CheckFailed(f"the {family}'s search picks masks whose loss is {shortfall:.2g} below the worst pair's")
    require_paths(scorer, _paths(family, device, mixed))
    return f"{family} within {shortfall:.0e} of the worst loss"


def check_compiling(family: str, device: torch.device, mixed: bool) -> str:
    try:
        return check_certificates(family, device, mixed, compiled=True)
    except CheckFailed as failure:
        if shutil.which(compiler := os.environ.get("CXX") or "g++") or f"dropped {COMPILED}" not in str(failure):
            raise
        raise CheckWarning(
            f"there is no C++ compiler ({compiler}), so long certifications on a GPU may run uncompiled: more slowly, "
            "with the same results. Install g++, or set CXX."
        ) from failure

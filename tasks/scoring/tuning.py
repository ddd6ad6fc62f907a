"""Chooses how a model's views are computed, and checks each fast path against the plain model before use.

On a CPU no choice depends on a timing, so that a run can be repeated bit for bit.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx, nn

from tasks.devices import synchronize
from tasks.scoring.fusing import fuse, twin
from tasks.scoring.reuse import Reuser

log = logging.getLogger(__name__)

TOLERANCE = 2e-4  # of the largest logit; folding and reuse stay some twenty times under it
MOST_WORK_SHARE = 0.7  # above this share of the multiply-adds, gathering costs what reuse saves
LEAST_MULTIPLY_ADDS = 5e8  # below this for a view, indexing costs what reuse saves


@dataclass(frozen=True)
class Techniques:
    """The speed tricks that a scorer may use. None leaves the choice to the scorer."""

    fuse: bool = True
    class_token: bool = True
    reuse: bool | None = None
    compile: bool = False
    batch_size: int | None = None


def agrees(name: str, candidate: Callable[[], torch.Tensor], expected: torch.Tensor) -> bool:
    """Whether a fast path gives the plain model's logits. One that raises does not."""
    try:
        error = float((candidate().float() - expected).abs().max())
    except Exception as failure:
        log.info("%s is not used: %s", name, failure)
        return False
    if error <= TOLERANCE * max(float(expected.abs().max()), 1e-3):
        return True
    log.warning("%s is not used: its logits differ from the plain model's by %.2g", name, error)
    return False


def is_observed(model: nn.Module) -> bool:
    """Hooks may count or change what a layer sees, so a model that has any runs as it is."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def fastest_twin(
    model: nn.Module, views: torch.Tensor, expected: torch.Tensor, allowed: Techniques
) -> nn.Module | None:
    """The first twin that agrees with the plain model, from the boldest to the plainest."""
    builders: list[Callable[[], nn.Module]] = [lambda: twin(model)]
    if allowed.fuse:
        builders.insert(0, lambda: fuse(model, trace=False, trim=False))
        builders.insert(0, lambda: fuse(model, trim=allowed.class_token))
    for build in builders:
        try:
            fast = build()
        except Exception as failure:  # a model that cannot be copied
            log.info("no fast twin: %s", failure)
            continue
        if agrees("a fast twin", lambda fast=fast: fast(views), expected):  # type: ignore[misc]
            return fast
    return None


def reuser_for(fast: nn.Module | None, image: torch.Tensor) -> Reuser | None:
    if not isinstance(fast, fx.GraphModule) or sum(node.op == "placeholder" for node in fast.graph.nodes) != 1:
        return None
    return Reuser(fast, image)


def reuse_pays(reuser: Reuser, boxes: np.ndarray) -> bool:
    return reuser.multiply_adds >= LEAST_MULTIPLY_ADDS and reuser.work_share(boxes) <= MOST_WORK_SHARE


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time of a second call, after one that warms up."""
    work()
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def batch_size_for(image: torch.Tensor) -> int:
    """Views a batch: on a CPU as many as stay in the cache, on a GPU enough to fill it."""
    pixels = image.shape[-2] * image.shape[-1]
    views_at_224 = {"cpu": 4, "cuda": 256}.get(image.device.type, 32)
    return int(np.clip(views_at_224 * 224 * 224 // pixels, 1, 192 if image.is_cpu else 4096))


def pool_budget(device: torch.device) -> int:
    """Bytes for the activations that reuse keeps."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 1 << 30

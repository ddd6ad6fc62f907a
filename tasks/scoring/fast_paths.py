"""Chooses how a model's views are computed, and checks each fast path against the plain model before use.

On a CPU no choice depends on a timing, so that a run can be repeated bit for bit.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import fx, nn

from tasks.core.devices import synchronize
from tasks.core.errors import one_line
from tasks.core.memory import BatchSize, room_on_gpu
from tasks.core.rounding import allowed_error
from tasks.scoring.admission import is_stock
from tasks.scoring.fusing import fuse, twin, with_fast_layers
from tasks.scoring.reuse import Reuser

log = logging.getLogger(__name__)

TOLERANCE = 2e-4  # of the logits' size; folding and reuse stay some twenty times under it
MOST_WORK_SHARE = 0.7  # above this share of the multiply-adds, gathering costs what reuse saves
LEAST_MULTIPLY_ADDS = 5e8  # below this for a view, indexing costs what reuse saves


@dataclass(frozen=True)
class Techniques:
    """The speed tricks that a scorer may use. None leaves the choice to the scorer; True skips its timing."""

    fuse: bool = True
    class_token: bool = True
    reuse: bool | None = None
    compile: bool | None = False
    batch_size: int | None = None


@dataclass
class ReuseSizes:
    """How many images' activations are kept at once (0: reuse is off), and how many views are computed at once."""

    images: int
    views: BatchSize

    def halve(self) -> None:
        self.images, self.views = self.images // 2, BatchSize(self.views.size // 2)


def fault(candidate: Callable[[], torch.Tensor], expected: torch.Tensor, allowed: float = 0.0) -> str | None:
    """Why a fast path does not give the plain model's logits, to rounding or to `allowed`. None if it does."""
    try:
        errors = (candidate().float() - expected).abs()
        within = errors <= allowed_error(expected, TOLERANCE).clamp(min=allowed)
        error = float(torch.where(within, 0, errors).max())
    except Exception as failure:
        return one_line(f"{type(failure).__name__}: {failure}")[:600]
    return f"its logits differ from the plain model's by {error:.2g}" if error else None


def agrees(name: str, candidate: Callable[[], torch.Tensor], expected: torch.Tensor) -> bool:
    """For paths that many a sound model does not suit, so that dropping one is no news."""
    if cause := fault(candidate, expected):
        log.info("%s is not used: %s", name, cause)
    return cause is None


def fastest_twin(
    model: nn.Module, views: torch.Tensor, expected: torch.Tensor, allowed: Techniques
) -> nn.Module | None:
    """The first twin that the model's structure admits and that agrees with it, from the boldest to the plainest."""
    builders: list[Callable[[], nn.Module | None]] = [lambda: twin(model) if is_stock(model) else None]
    if allowed.fuse:
        builders.insert(0, lambda: with_fast_layers(model) if is_stock(model) else None)
        builders.insert(0, lambda: fuse(model, views[:1], trim=allowed.class_token))
    for build in builders:
        try:
            fast = build()
        except Exception as failure:  # a model that cannot be copied
            log.info("no fast twin: %s", failure)
            continue
        if fast is not None and agrees("a fast twin", partial(fast, views.clone()), expected):
            return fast
    return None


def reuser_for(fast: nn.Module | None, image: torch.Tensor) -> Reuser | None:
    if not isinstance(fast, fx.GraphModule) or sum(node.op == "placeholder" for node in fast.graph.nodes) != 1:
        return None
    # MPS compiles a graph for each new shape and never frees one, and reuse makes a new shape at nearly every call.
    return None if image.is_mps else Reuser(fast, image)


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


def is_faster(work: Callable[[], object], rival: Callable[[], object], device: torch.device) -> bool:
    return seconds(work, device) < seconds(rival, device)


def batch_size_for(image: torch.Tensor) -> int:
    """Views a batch: on a CPU as many as stay in the cache, on a GPU enough to fill it."""
    pixels = image.shape[-2] * image.shape[-1]
    views_at_224 = {"cpu": 4, "cuda": 256}.get(image.device.type, 32)
    return int(np.clip(views_at_224 * 224 * 224 // pixels, 1, 192 if image.is_cpu else 4096))


def reuse_budget(device: torch.device) -> int:
    """Bytes for all that reuse holds: the activations that it keeps, and those of the batch at work."""
    return room_on_gpu(device) // 3 if device.type == "cuda" else 2 << 30


def reuse_sizes(reuser: Reuser, boxes: np.ndarray, batch_size: int) -> ReuseSizes:
    """The batch gets up to half of the budget, and the kept images the rest."""
    on_cpu = reuser.device.type == "cpu"
    budget, an_image, a_view = reuse_budget(reuser.device), reuser.bytes_an_image(boxes), reuser.bytes_a_view()
    wanted = 4 * batch_size if on_cpu else batch_size  # only a part of each view is computed, so more fit the cache
    views = BatchSize(min(wanted, min(budget // 2, budget - an_image) // a_view))
    images = max(budget - views.size * a_view, 0) // max(an_image, 1)
    return ReuseSizes(min(images, 4 if on_cpu else 64), views)

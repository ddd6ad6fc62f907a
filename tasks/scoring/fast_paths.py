"""The rules for the scorer's optimisations: which are allowed, how they are checked and timed, and their batch sizes.

On a CPU no choice depends on a timing, so that a run can be repeated bit for bit.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx, nn

from tasks.core.devices import synchronize
from tasks.core.errors import one_line
from tasks.core.memory import BatchSize, free_gpu_bytes
from tasks.core.rounding import allowed_error
from tasks.scoring.reuse import Reuser

log = logging.getLogger(__name__)

TOLERANCE = 2e-4  # a share of the logits' size; fused layers and reuse stay some twenty times under it
MOST_WORK_SHARE = 0.7  # if reuse leaves more than this share of the multiply-adds, gathering costs what it saves
LEAST_MULTIPLY_ADDS = 5e8  # in a model with fewer multiply-adds per view, indexing costs what reuse saves


@dataclass(frozen=True)
class Techniques:
    """The optimisations that may be used in running a model on masked images.

    For `reuse` and `compile`, None means "if it is faster" and True means "even if it is not". An optimisation that
    fails its check against the unmodified model is never used.
    """

    fuse: bool = True
    """Merge batch norms and activations into the layers before them."""
    class_token: bool = True
    """In a vision transformer's last block, compute only the tokens that the head reads."""
    reuse: bool | None = None
    """Share activations between the masked views of an image."""
    compile: bool | None = False
    """Use `torch.compile`."""
    batch_size: int | None = None
    """Views per forward pass. None chooses by the device and the image size."""


@dataclass
class ReuseSizes:
    """The memory limits for reusing a CNN's activations between the masked views of an image."""

    images: int
    """How many images' activations are kept at once. Zero switches reuse off."""
    views: BatchSize
    """How many views are computed at once."""

    def halve(self) -> None:
        """Halve the batch size and the number of images whose activations are cached, after memory has run out."""
        self.images //= 2
        self.views = BatchSize(self.views.size // 2)


def mismatch(candidate: Callable[[], torch.Tensor], expected: torch.Tensor, allowed: float = 0.0) -> str | None:
    """Run an optimised computation, and return why it does not give the `expected` logits, or None if it does.

    A logit may be off by rounding, or by `allowed` if that is more. An exception counts as a mismatch.
    """
    try:
        errors = (candidate().float() - expected).abs()
        within = errors <= allowed_error(expected, TOLERANCE).clamp(min=allowed)
        error = float(torch.where(within, 0, errors).max())
    except Exception as failure:
        return one_line(f"{type(failure).__name__}: {failure}")[:600]
    return f"its logits differ from the plain model's by {error:.2g}" if error else None


def agrees(name: str, candidate: Callable[[], torch.Tensor], expected: torch.Tensor) -> bool:
    """Run an optimised computation, and return whether it gives the `expected` logits, to within rounding.

    A mismatch is only logged, and the user is not warned. Use this where a mismatch is normal for some models.
    """
    cause = mismatch(candidate, expected)
    if cause is not None:
        log.info("%s is not used: %s", name, cause)
    return cause is None


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Call `work` once to warm up, and return the seconds that a second call takes on the device."""
    work()
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def is_faster(work: Callable[[], object], rival: Callable[[], object], device: torch.device) -> bool:
    """Time two functions on the device, and return whether `work` takes less time than `rival`."""
    return seconds(work, device) < seconds(rival, device)


def batch_size_for(image: torch.Tensor) -> int:
    """Return a batch size for images like this one: what stays in a CPU's cache, or enough to keep a GPU busy."""
    pixels = image.shape[-2] * image.shape[-1]
    views_at_224 = {"cpu": 4, "cuda": 256}.get(image.device.type, 32)
    return int(np.clip(views_at_224 * 224 * 224 // pixels, 1, 192 if image.is_cpu else 4096))


def reuser_for(twin: nn.Module | None, image: torch.Tensor) -> Reuser | None:
    """Analyse a traced model for reuse of its activations, or return None if the model or the device rules that out."""
    if not isinstance(twin, fx.GraphModule) or sum(node.op == "placeholder" for node in twin.graph.nodes) != 1:
        return None
    # MPS compiles a graph for each new shape and never frees one, and reuse makes a new shape at nearly every call.
    return None if image.is_mps else Reuser(twin, image)


def reuse_pays(reuser: Reuser, boxes: np.ndarray) -> bool:
    """Estimate, from counts of multiply-adds, whether reusing a CNN's activations saves time with these masks."""
    return reuser.multiply_adds >= LEAST_MULTIPLY_ADDS and reuser.work_share(boxes) <= MOST_WORK_SHARE


def reuse_budget(device: torch.device) -> int:
    """Return how many bytes may be spent on caching a CNN's activations and on computing a batch from that cache."""
    return free_gpu_bytes(device) // 3 if device.type == "cuda" else 2 << 30


def reuse_sizes(reuser: Reuser, boxes: np.ndarray, batch_size: int) -> ReuseSizes:
    """Choose how many images' activations to cache at once, and how many masked images to compute per batch.

    The batch gets up to half of the memory that `reuse_budget` allows, and the cache gets the rest.
    """
    on_cpu = reuser.device.type == "cpu"
    budget = reuse_budget(reuser.device)
    per_image = reuser.bytes_per_image(boxes)
    per_view = reuser.bytes_per_view()
    wanted = 4 * batch_size if on_cpu else batch_size  # only a part of each view is computed, so more fit the cache
    views = BatchSize(min(wanted, min(budget // 2, budget - per_image) // per_view))
    images = max(budget - views.size * per_view, 0) // max(per_image, 1)
    return ReuseSizes(min(images, 4 if on_cpu else 64), views)

"""The view scorer: images and boxes in, logits out. Every speed trick lives behind it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tasks.devices import half_precision, is_out_of_memory, true_float32, upload
from tasks.errors import InputError
from tasks.masks import NO_MASK, blank, covering_set
from tasks.scoring import fusing, tuning
from tasks.scoring.reuse import ReusedViews, Reuser
from tasks.scoring.tuning import Techniques

Compute = Callable[[np.ndarray, np.ndarray, np.ndarray], torch.Tensor]
GUARD_FACTOR = 4.0  # a swap of the top two needs at most twice the largest error; the rest is room to spare


@dataclass
class Group:
    """Some of the images, ready to be scored under any one or two masks of a table."""

    members: slice
    score: Compute
    """Logits [V, classes] for `image` [V] (counted within the group) under masks `first` [V] and `second` [V]."""

    def __len__(self) -> int:
        return self.members.stop - self.members.start


class ViewScorer:
    """Scores views with `model` in evaluation mode, in batches of bounded size.

    `fill` is what a blanked pixel becomes in the model's input: a number, or one for each channel. With `mixed`,
    views are scored in half precision; with `guard` as well, close calls are scored again in float32.
    """

    def __init__(
        self,
        model: nn.Module,
        fill: torch.Tensor | float = 0.0,
        *,
        mixed: bool = False,
        guard: bool = True,
        techniques: Techniques | None = None,
    ) -> None:
        self.model, self.mixed, self.guard = model, mixed, guard and mixed
        self.techniques = techniques or Techniques()
        tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
        self.device = torch.device("cpu") if tensor is None else tensor.device
        if tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16, torch.float64):
            raise InputError(f"the model is in {tensor.dtype}. Call .float() on it and on the images.")
        self.fill = torch.as_tensor(fill, dtype=torch.float32, device=self.device).reshape(-1, 1, 1)
        self.batch_size = 0
        self.margin = 0.0
        self.passes = 0
        self.rescored = 0
        self._shape: torch.Size | None = None
        self._fast: nn.Module | None = None
        self._compiled: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._reuser: Reuser | None = None
        self._reuse_group_sizes: dict[bytes, int] = {}
        self._layout = torch.channels_last

    def refresh(self, images: torch.Tensor | None = None) -> None:
        """Call after the model's weights have changed. Pass images if it may have changed in other ways too."""
        if self._fast is None:
            return
        fusing.refresh(fast := self._fast)
        if images is not None and len(images):
            with self._inference():
                view = upload(images[:1], self.device).contiguous()
                if tuning.is_observed(self.model) or not tuning.agrees(
                    "the old twin", lambda: fast(view), self._as_given(view)
                ):
                    self._shape = self._fast = self._reuser = None

    def logits(self, images: torch.Tensor, boxes: np.ndarray | None = None) -> torch.Tensor:
        """Logits [N, classes] of images [N, C, H, W], each with its own boxes [N, K, 4] blanked."""
        self.prepare(images)
        own = np.zeros((len(images), 0, 4), int) if boxes is None else boxes
        with self._inference():
            return self._plain(upload(images, self.device), np.arange(len(images)), own)

    def groups(self, images: torch.Tensor, boxes: np.ndarray, reuse: bool = True) -> Iterator[Group]:
        """Split images [N, C, H, W] into groups that fit in memory, for views made from the table boxes [M, 4].

        A group is valid until the next one is taken. Asking for one-mask views (`first == second`) before pairs
        lets a CNN reuse them; pass `reuse=False` when only a few pairs an image will be scored.
        """
        self.prepare(images)
        images = upload(images, self.device)
        size = self._reuse_group_size(images, boxes) if reuse else 0
        done = 0
        while size and done < len(images):
            members = slice(done, min(done + size, len(images)))
            try:
                score = self._reusing(images[members], boxes)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                size = self._reuse_group_sizes[boxes.tobytes()] = size // 2
                continue
            yield Group(members, score)
            done = members.stop
        if done < len(images):
            yield Group(slice(done, len(images)), self._not_reusing(images[done:], boxes))

    def prepare(self, images: torch.Tensor) -> None:
        """Choose and check the fast paths, and calibrate the guard. Happens by itself on the first images."""
        if images.shape[1:] == self._shape:
            return
        self._shape, self._reuse_group_sizes, self._compiled = images.shape[1:], {}, None
        sample = upload(images[:4], self.device)
        self.batch_size = self.techniques.batch_size or tuning.batch_size_for(sample)
        masks = covering_set((images.shape[2], images.shape[3]), (1, 1), 3).boxes
        with self._inference():
            if not tuning.is_observed(self.model):
                views = blank(sample[[0, -1]], upload(masks[[0, -1], None], self.device), self.fill)
                expected = self._as_given(views.contiguous())
                views = views.contiguous(memory_format=torch.channels_last)
                self._fast = tuning.fastest_twin(self.model, views, expected, self.techniques)
                if self.techniques.reuse is not False and not self.mixed:
                    self._reuser = tuning.reuser_for(self._fast, views[:1])
                if self.techniques.compile and self._fast is not None:
                    self._try_compiling(self._fast, views, expected)
            if self.guard:
                count = len(sample) * len(masks)  # a compiled twin runs only on full batches, so it needs one
                image, mask = np.divmod(
                    np.arange(max(count, self.batch_size * bool(self._compiled))) % count, len(masks)
                )
                boxes = np.stack([masks[mask], masks[::-1][mask]], axis=1)
                self._widen_margin(*(self._batches(sample, image, boxes, half) for half in (True, False)))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with torch.inference_mode(), true_float32(), half_precision(self.device, enabled=False):
            yield

    def _as_given(self, views: torch.Tensor) -> torch.Tensor:
        training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            logits = self.model(views)
        finally:
            for module in training:
                module.training = True
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("the model must return one tensor of logits, [images, classes]. Wrap it so that it does.")
        return logits

    def _forward(self, views: torch.Tensor, half: bool) -> torch.Tensor:
        with half_precision(self.device, half):
            if self._fast is None:
                try:
                    return self._as_given(views.contiguous(memory_format=self._layout)).float()
                except RuntimeError as error:
                    if self._layout == torch.contiguous_format or is_out_of_memory(error):
                        raise
                    self._layout = torch.contiguous_format  # code that calls `view` can refuse channels-last
                    return self._as_given(views.contiguous()).float()
            # Kernels are compiled for each new shape, so a short batch is padded to one of a few sizes.
            compiled = self._compiled if half == self.mixed and 2 * len(views) > self.batch_size else None
            count = len(views)
            if padding := -count % (self.batch_size if compiled else max(self.batch_size // 16, 1)):
                views = torch.cat([views, views[-1:].expand(padding, -1, -1, -1)])
            return (compiled or self._fast)(views.contiguous(memory_format=torch.channels_last))[:count].float()

    def _in_batches(self, count: int, work: Callable[[slice], torch.Tensor], scale: int = 1) -> torch.Tensor:
        parts, done = [], 0
        while done < count:
            try:
                parts.append(work(slice(done, done + self.batch_size * scale)))
            except RuntimeError as error:
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size //= 2
                continue
            done += len(parts[-1])
        return torch.cat(parts)

    def _batches(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray, half: bool) -> torch.Tensor:
        index, corners = upload(image, self.device), upload(boxes, self.device)
        return self._in_batches(
            len(image), lambda part: self._forward(blank(images[index[part]], corners[part], self.fill), half)
        )

    def _plain(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        self.passes += len(image)
        logits = self._batches(images, image, boxes, self.mixed)
        if self.guard and logits.shape[1] > 1:
            top = logits.topk(2).values
            clear = (top[:, 0] - top[:, 1] > self.margin) & logits.isfinite().all(dim=1)
            close = np.flatnonzero(~clear.cpu().numpy())
            if len(close):
                exact = self._batches(images, image[close], boxes[close], half=False)
                self._widen_margin(logits[close], exact)
                logits[close] = exact
                self.rescored += len(close)
        return logits

    def _widen_margin(self, half: torch.Tensor, exact: torch.Tensor) -> None:
        error = (half - exact).abs().nan_to_num(nan=0.0, posinf=0.0).max()
        self.margin = max(self.margin, GUARD_FACTOR * float(error))

    def _not_reusing(self, images: torch.Tensor, boxes: np.ndarray) -> Compute:
        table = np.vstack([boxes, np.zeros(4, int)])  # NO_MASK indexes the empty box at the end

        def score(image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
            with self._inference():
                return self._plain(images, image, np.stack([table[first], table[second]], axis=1))

        return score

    def _reusing(self, images: torch.Tensor, boxes: np.ndarray) -> Compute:
        assert self._reuser is not None
        scale = 4 if images.is_cpu else 1  # only a part of each view is computed, so more of them fit the cache
        with self._inference():
            views = ReusedViews(self._reuser, images, boxes, self.fill, self.batch_size * scale)

        def score(image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
            self.passes += len(image)
            with self._inference():
                return self._in_batches(len(image), lambda p: views(image[p], first[p], second[p]), scale)

        return score

    def _reuse_group_size(self, images: torch.Tensor, boxes: np.ndarray) -> int:
        """How many images' activations to keep at once; 0 if reuse is wrong, too large or slower here."""
        key = boxes.tobytes()
        if key not in self._reuse_group_sizes:
            size, passes, forced = 0, self.passes, self.techniques.reuse
            if self._reuser is not None and (forced or tuning.reuse_pays(self._reuser, boxes)):
                size = tuning.pool_budget(self.device) // max(self._reuser.bytes_an_image(boxes), 1)
                if size and not self._reuse_holds(images[:1], boxes, timed=not forced and not images.is_cpu):
                    size = 0
            self._reuse_group_sizes[key], self.passes = min(size, 4 if images.is_cpu else 64), passes
        return self._reuse_group_sizes[key]

    def _reuse_holds(self, image: torch.Tensor, boxes: np.ndarray, timed: bool) -> bool:
        def run(opened: Callable[[torch.Tensor, np.ndarray], Compute], *requests: np.ndarray) -> torch.Tensor:
            score = opened(image, boxes)
            return torch.cat([score(np.zeros(len(pairs), int), pairs[:, 0], pairs[:, 1]) for pairs in requests])

        middle, last = len(boxes) // 2, len(boxes) - 1
        requests = np.array([[0, 0], [middle, middle]]), np.array([[0, middle], [middle, last], [NO_MASK, NO_MASK]])
        with self._inference():
            corners = np.vstack([boxes, np.zeros(4, int)])[np.vstack(requests)]
            views = blank(image.expand(len(corners), -1, -1, -1), upload(corners, self.device), self.fill)
            if not tuning.agrees("reuse", lambda: run(self._reusing, *requests), self._as_given(views.contiguous())):
                return False
        if not timed:
            return True
        singles = np.repeat(np.arange(len(boxes))[:, None], 2, axis=1)
        pairs = np.transpose(np.triu_indices(len(boxes)))[: 4 * self.batch_size]
        reusing = tuning.seconds(lambda: run(self._reusing, singles, pairs), self.device)
        return reusing < tuning.seconds(lambda: run(self._not_reusing, singles, pairs), self.device)

    def _try_compiling(self, fast: nn.Module, views: torch.Tensor, expected: torch.Tensor) -> None:
        """Keep a compiled twin if it gives the plain model's logits and beats the eager twin."""
        cycle = torch.arange(self.batch_size, device=self.device) % len(views)
        batch = views[cycle].contiguous(memory_format=torch.channels_last)
        compiled = torch.compile(fast, dynamic=False)
        if tuning.agrees("torch.compile", lambda: compiled(batch), expected[cycle]):
            with half_precision(self.device, self.mixed):
                eager = tuning.seconds(lambda: fast(batch), self.device)
                if tuning.seconds(lambda: compiled(batch), self.device) < eager:
                    self._compiled = compiled

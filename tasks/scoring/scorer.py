"""The view scorer: images and boxes in, logits out. Every speed trick lives behind it."""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tasks.core.boxes import NO_MASK, blank, boxes_of_views, grid_boxes
from tasks.core.devices import half_precision, true_float32, upload
from tasks.core.errors import InputError
from tasks.core.locks import device_lock, device_of
from tasks.core.memory import BatchSize, is_out_of_memory
from tasks.core.sizes import PIXELS, MaskUnit, Size, cover_axis
from tasks.models import purity
from tasks.models.modes import evaluating
from tasks.models.outputs import with_two_classes
from tasks.scoring import admission, fast_paths, fusing
from tasks.scoring.audit import Audit
from tasks.scoring.compiling import NotCompiled, compiled_twin
from tasks.scoring.fast_paths import ReuseSizes, Techniques
from tasks.scoring.group import Compute, Group
from tasks.scoring.reuse import ReusedViews, Reuser

log = logging.getLogger(__name__)
GUARD_FACTOR = 4.0  # a swap of the top two needs at most twice the largest error; the rest is room to spare
MOST_LOGITS = 1 << 23  # held at once by `Group.summarise`, unless one batch has more
REUSE, COMPILED = "reused activations", "torch.compile"
Batches = Callable[[np.ndarray, np.ndarray, bool], torch.Tensor]
"""Logits [V, classes] of `image` [V] under boxes [V, K, 4], in half precision or not."""


class ViewScorer:
    """Scores views with `model` in evaluation mode, in batches of bounded size.

    `fill` is what a blanked pixel becomes in the model's input: a number, or one for each channel. With `mixed`,
    views are scored in half precision, and again in float32 if they overflow; with `guard`, close calls are too.
    A model's single logit comes back as two. Threads may share a scorer: they take turns.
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
        self.device = device_of(model)
        tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
        if tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16, torch.float64):
            raise InputError(f"the model is in {tensor.dtype}. Call .float() on it and on the images.")
        self.fill = upload(torch.as_tensor(fill, dtype=torch.float32), self.device).reshape(-1, 1, 1)
        self.margin = 0.0
        self.passes = 0
        self.rescored = 0
        self.classes = 0
        """The model's outputs, known once a view has been scored."""
        self.dropped: dict[str, str] = {}
        """The fast paths that failed their check, each with the cause."""
        self._used: set[str] = set()
        self._batch = BatchSize(1)
        self._sample: torch.Tensor | None = None
        self._fast: nn.Module | None = None
        self._compiled: dict[int, Callable[[torch.Tensor], torch.Tensor] | None] = {}  # by batch size
        self._reuser: Reuser | None = None
        self._reuse_sizes: dict[bytes, ReuseSizes] = {}  # by table of boxes
        self._purity = purity.Purity(None)
        self._own_code = True
        self._structure: list[Hashable] = []
        self._audits, self.audit = False, Audit(mixed)

    @property
    def batch_size(self) -> int:
        return self._batch.size

    def unit(self, image: Size) -> MaskUnit:
        """What this scorer's mask sets must be made of."""
        return PIXELS

    def with_gradients(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        """The logits of images[image] under boxes [V, K, 4], by the model itself, in the mode that it is in."""
        with device_lock(self.device):
            return with_two_classes(self._with_gradients(images, image, boxes))

    def _with_gradients(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        return self._call(self.model, self._views(images, image, boxes).contiguous(), boxes)

    @contextmanager
    def training_step(self, images: torch.Tensor) -> Iterator[None]:
        """Within it the weights stand still, so that `with_gradients` may go on from a search of these very images."""
        yield

    def fast_paths(self) -> set[str]:
        """The names of the tricks that have served views so far."""
        return self._used | fusing.tricks_of(self._fast)

    def refresh(self, images: torch.Tensor | None = None) -> None:
        """Call after the model's weights have changed. Pass images if it may have changed in other ways too."""
        with device_lock(self.device):
            if images is not None and admission.structure_of(self.model) != self._structure:
                self._sample = self._fast = self._reuser = None
            if self._fast is not None:
                fusing.refresh(self._fast)

    @contextmanager
    def requiring_purity(self, images: torch.Tensor) -> Iterator[None]:
        """Refuse a model whose logits for an image can depend on anything else, before and after the work inside.

        A user's own code may keep state where it cannot be seen, so it must end with the logits that it began with.
        """

        def first_logits() -> torch.Tensor:
            with self._inference():
                return self._as_given(upload(images[:1], self.device), np.zeros((1, 0, 4), int)).float().clone()

        self.prepare(images)
        if self._purity.fault is not None:
            raise purity.refusal(self._purity.fault)
        before = first_logits() if self._own_code else None
        yield
        if before is not None and purity.differ(first_logits(), before, self._purity.spread):
            self._purity = purity.Purity(purity.CHANGES)
            raise purity.refusal(purity.CHANGES)

    def logits(self, images: torch.Tensor, boxes: np.ndarray | None = None) -> torch.Tensor:
        """Logits [N, classes] of images [N, C, H, W], each with its own boxes [N, K, 4] blanked."""
        images, own = upload(images, self.device), np.zeros((len(images), 0, 4), int) if boxes is None else boxes
        with device_lock(self.device):
            self.prepare(images)
            with self._inference():
                logits = self._guarded(self._whole_views(images), np.arange(len(images)), own)
            self._audited(logits, images, np.arange(len(images)), own)
            self._finish_audit()
        return with_two_classes(logits)

    def groups(self, images: torch.Tensor, boxes: np.ndarray, reuse: bool = True) -> Iterator[Group]:
        """Split images [N, C, H, W] into groups that fit in memory, for views made from the table boxes [M, 4].

        Finish with a group before taking the next, or its activations are computed again. Asking for one-mask views
        (`first == second`) before pairs lets a CNN reuse them; pass `reuse=False` when only a few pairs an image
        will be scored.
        """
        images, done = upload(images, self.device), 0
        with device_lock(self.device):
            self.prepare(images)
            reuser = self._reuser
            sizes = self._sizes_for_reuse(images, boxes) if reuse else ReuseSizes(0, BatchSize(1))
            self.audit.restart()
        while sizes.images and done < len(images):
            members = slice(done, min(done + sizes.images, len(images)))
            try:
                score = self._reusing(reuser, images[members], boxes, sizes.views)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                sizes.halve()
                self._release_pools()
                continue
            self._used.add(REUSE)
            yield self._group(members, score, images, boxes)
            done = members.stop
        if not images.is_cpu:  # a GPU's allocator hands memory out again at no cost, and a training step needs it
            self._release_pools()
        for members in self._slices(done, len(images)):
            yield self._group(members, self._under(boxes, self._batches_for(images, members)), images, boxes)
        self._finish_audit()

    def prepare(self, images: torch.Tensor) -> None:
        """Choose and check the fast paths, and calibrate the guard. Happens by itself on the first images."""
        with device_lock(self.device):
            if self._sample is None or images.shape[1:] != self._sample.shape[1:]:
                try:
                    self._prepare(images)
                except BaseException:
                    self._sample = None  # or the next call would go on with a model that was never checked
                    raise

    def _prepare(self, images: torch.Tensor) -> None:
        self._sample, self._reuse_sizes, self._compiled = upload(images[:4], self.device).detach().clone(), {}, {}
        self.audit.restart()
        self._batch = BatchSize(self.techniques.batch_size or fast_paths.batch_size_for(self._sample))
        with self._inference():
            image, boxes = self._sample_views()
            own = boxes[[0, -1], :1]
            views = self._views(self._sample, image[[0, -1]], own)
            expected = self._as_given(views, own)
            self._own_code, self._fast, self._reuser = not admission.is_stock(self.model), None, None
            self._purity = purity.examine(self.model, views[:1], self._own_code, self.batch_size)
            self._audits, self.audit.spread = self._purity.fault is None, self._purity.spread
            if self._audits and not admission.is_observed(self.model):
                views = views.contiguous(memory_format=torch.channels_last)
                self._fast = self._fastest_twin(views, own, expected)
                if self.techniques.reuse is not False and not self.mixed:
                    self._reuser = fast_paths.reuser_for(self._fast, views[:1].clone())
            self._structure = admission.structure_of(self.model)
            if self.guard:
                self._widen_margin(*(self._batches(self._sample, image, boxes, half) for half in (True, False)))

    def _fastest_twin(self, views: torch.Tensor, boxes: np.ndarray, expected: torch.Tensor) -> nn.Module | None:
        return fast_paths.fastest_twin(self.model, views, expected, self.techniques)

    def _slices(self, start: int, stop: int) -> list[slice]:
        """The groups of those images that keep no activations."""
        return [slice(start, stop)] if start < stop else []

    def _batches_for(self, images: torch.Tensor, members: slice) -> Batches:
        return self._whole_views(images[members])

    def _sample_views(self) -> tuple[np.ndarray, np.ndarray]:
        """The views that checks use: for each, its image in the sample and its two boxes."""
        assert self._sample is not None
        (height, _, tops), (width, _, lefts) = (cover_axis(side, 1, 3) for side in self._sample.shape[2:])
        masks = grid_boxes((height, width), tops, lefts)
        image, mask = np.divmod(np.arange(len(self._sample) * len(masks)), len(masks))
        return image, np.stack([masks[mask], masks[::-1][mask]], axis=1)

    def _views(self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        return blank(images[upload(image, self.device)], upload(boxes, self.device), self.fill)

    def _views_at_once(self) -> int:
        batches = MOST_LOGITS // (self.classes * self.batch_size) if self.classes else 1
        return max(batches, 1) * self.batch_size

    def _drop(self, path: str, cause: object) -> None:
        self.dropped[path] = str(cause)
        log.warning("scoring goes on without %s, more slowly but with the same results: %s", path, cause)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with device_lock(self.device), torch.inference_mode(), true_float32(), half_precision(self.device, False):
            yield

    # The audit

    def _group(self, members: slice, score: Compute, images: torch.Tensor, boxes: np.ndarray) -> Group:
        def audited(image: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            with device_lock(self.device):
                self.prepare(images)  # another caller may have brought images of another size
                logits = score(image, *masks)
                self._audited(logits, images[members], image, boxes_of_views(boxes, *masks))
            return with_two_classes(logits)

        return Group(members, audited, self._views_at_once)

    def _audited(self, logits: torch.Tensor, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray) -> None:
        def views_at(rows: np.ndarray) -> torch.Tensor:
            return self._views(images, image[rows], boxes[rows])

        with torch.inference_mode():
            full = self._audits and self.audit.note(logits, boxes, views_at)
        if full:
            self._finish_audit()

    def _finish_audit(self) -> None:
        def plain(views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
            return torch.cat(list(self._batch.over(len(views), lambda p: self._as_given(views[p], boxes[p]).float())))

        with self._inference():
            self.audit.check(plain)

    # Whole views

    def _call(
        self, model: Callable[[torch.Tensor], torch.Tensor], views: torch.Tensor, boxes: np.ndarray
    ) -> torch.Tensor:
        """The views have been blanked already."""
        return model(views)

    def _as_given(self, views: torch.Tensor, boxes: np.ndarray) -> torch.Tensor:
        with evaluating(self.model):
            own = views.clone(memory_format=torch.contiguous_format)  # the model may write to its input
            logits = self._call(self.model, own, boxes)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
            raise InputError("the model must return one tensor of logits, [images, classes]. Wrap it so that it does.")
        self.classes = max(logits.shape[1], 2)
        return logits

    def _forward(self, views: torch.Tensor, boxes: np.ndarray, half: bool, may_compile: bool) -> torch.Tensor:
        count = len(views)
        compiled = self._compiled_twin() if may_compile and 2 * count > self.batch_size else None
        with half_precision(self.device, half):
            if self._fast is None:
                return self._as_given(views, boxes).float()
            # Kernels are compiled for each new shape, so a short batch is padded to one of a few sizes.
            if padding := -count % (max(self.batch_size // 16, 1) if compiled is None else self.batch_size):
                views = torch.cat([views, views[-1:].expand(padding, -1, -1, -1)])
                boxes = np.concatenate([boxes, boxes[-1:].repeat(padding, axis=0)])
            model = self._fast if compiled is None else compiled
            return self._call(model, views.contiguous(memory_format=torch.channels_last), boxes)[:count].float()

    def _compiled_twin(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Compiled when the first batch that can use it comes, and again if the batch size has had to shrink."""
        if self.techniques.compile is False or self._fast is None or COMPILED in self.dropped:
            return None
        if self.batch_size not in self._compiled:
            assert self._sample is not None
            image, boxes = self._sample_views()
            views = self._views(self._sample, image[: self.batch_size], boxes[: self.batch_size])
            cycle = torch.arange(self.batch_size, device=self.device) % len(views)
            batch = views[cycle].contiguous(memory_format=torch.channels_last)
            expected = self._as_given(views, boxes[: self.batch_size])[cycle]
            try:
                compiled = compiled_twin(self._fast, batch, expected, self.mixed, timed=not self.techniques.compile)
            except NotCompiled as cause:
                self._drop(COMPILED, cause)
                return None
            if compiled is not None:
                with half_precision(self.device, self.mixed):
                    self._widen_margin(compiled(batch), expected)
                self._used.add(COMPILED)
            self._compiled = {self.batch_size: compiled}
        return self._compiled[self.batch_size]

    def _batches(
        self, images: torch.Tensor, image: np.ndarray, boxes: np.ndarray, half: bool, may_compile: bool = False
    ) -> torch.Tensor:
        index, corners = upload(image, self.device), upload(boxes, self.device)

        def one_batch(part: slice) -> torch.Tensor:
            return self._forward(blank(images[index[part]], corners[part], self.fill), boxes[part], half, may_compile)

        return torch.cat(list(self._batch.over(len(image), one_batch)))

    def _whole_views(self, images: torch.Tensor) -> Batches:
        return lambda image, boxes, half: self._batches(images, image, boxes, half, may_compile=half == self.mixed)

    def _guarded(self, batches: Batches, image: np.ndarray, boxes: np.ndarray) -> torch.Tensor:
        self.passes += len(image)
        logits = batches(image, boxes, self.mixed)
        if self.mixed:
            clear = logits.isfinite().all(dim=1)
            if self.guard:
                top = with_two_classes(logits).topk(2).values
                clear &= top[:, 0] - top[:, 1] > self.margin
            if len(doubtful := np.flatnonzero(~clear.cpu().numpy())):
                exact = batches(image[doubtful], boxes[doubtful], False)
                rows = upload(doubtful, self.device)
                self._widen_margin(logits[rows], exact)
                logits[rows] = exact
                self.rescored += len(doubtful)
        return logits

    def _widen_margin(self, half: torch.Tensor, exact: torch.Tensor) -> None:
        if self.guard:
            error = (half - exact).abs().nan_to_num(nan=0.0, posinf=0.0).max()
            self.margin = max(self.margin, GUARD_FACTOR * float(error))

    def _under(self, boxes: np.ndarray, batches: Batches) -> Compute:
        def score(image: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            with self._inference():
                return self._guarded(batches, image, boxes_of_views(boxes, *masks))

        return score

    # Reused activations

    def _release_pools(self) -> None:
        with device_lock(self.device):
            if self._reuser is not None:
                self._reuser.release()

    def _reusing(self, reuser: Reuser | None, images: torch.Tensor, boxes: np.ndarray, batch: BatchSize) -> Compute:
        assert reuser is not None
        with self._inference():
            views = ReusedViews(reuser, images, boxes, self.fill, batch.size)

        def computed(image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
            return torch.cat(list(batch.over(len(image), lambda p: views(image[p], first[p], second[p]))))

        def score(image: np.ndarray, *masks: np.ndarray) -> torch.Tensor:
            if len(masks) > 2:
                return self._under(boxes, self._whole_views(images))(image, *masks)
            self.passes += len(image)
            with self._inference():
                views.take_pools()
                if len(unkept := views.worth_keeping(image, *masks)):
                    computed(unkept[:, 0], unkept[:, 1], unkept[:, 1])
                return computed(image, *masks)

        return score

    def _sizes_for_reuse(self, images: torch.Tensor, boxes: np.ndarray) -> ReuseSizes:
        """No images at all if reuse is wrong, too large or slower here."""
        key = boxes.tobytes()
        if key not in self._reuse_sizes:
            sizes, passes, forced = ReuseSizes(0, BatchSize(1)), self.passes, self.techniques.reuse
            if self._reuser is not None and (forced or fast_paths.reuse_pays(self._reuser, boxes)):
                sizes = fast_paths.reuse_sizes(self._reuser, boxes, self.batch_size)
                timed = not forced and not images.is_cpu
                if sizes.images and not self._reuse_holds(images[:1], boxes, sizes.views, timed):
                    sizes.images = 0
                    self._release_pools()
            self._reuse_sizes[key], self.passes = sizes, passes
        return self._reuse_sizes[key]

    def _reuse_holds(self, image: torch.Tensor, boxes: np.ndarray, batch: BatchSize, timed: bool) -> bool:
        def reusing(*requests: np.ndarray) -> torch.Tensor:
            score = self._reusing(self._reuser, image, boxes, batch)
            return torch.cat([score(np.zeros(len(pairs), int), pairs[:, 0], pairs[:, 1]) for pairs in requests])

        middle, last = len(boxes) // 2, len(boxes) - 1
        requests = np.array([[0, 0], [middle, middle]]), np.array([[0, middle], [middle, last], [NO_MASK, NO_MASK]])
        with self._inference():
            views = self._views(image, np.zeros(5, int), own := boxes_of_views(boxes, *np.vstack(requests).T))
            if cause := fast_paths.fault(lambda: reusing(*requests), self._as_given(views, own)):
                self._drop(REUSE, cause)
                return False
            if not timed:
                return True
            singles = np.repeat(np.arange(len(boxes))[:, None], 2, axis=1)
            pairs = np.transpose(np.triu_indices(len(boxes)))[: 4 * self.batch_size]
            corners = boxes_of_views(boxes, *np.vstack([singles, pairs]).T)
            return fast_paths.is_faster(
                lambda: reusing(singles, pairs),
                lambda: self._batches(image, np.zeros(len(corners), int), corners, half=False),
                self.device,
            )

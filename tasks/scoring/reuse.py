"""Reuse of a CNN's activations between the views of an image.

A mask changes only a box of each feature map. The view with masks i and j equals view i outside j's box and
view j outside i's, so only the overlap is computed; one-mask views come from the clean image in the same way.

A map is held as rows, one for each position. Maps that later views need live in pools, and an index says which
pool row stands at each position of each view. A convolution is then a gather and one matrix product over the
changed positions of a whole batch, whatever the shapes of their boxes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from tasks.core.boxes import NO_MASK
from tasks.core.devices import upload
from tasks.scoring.layers import Conv
from tasks.scoring.locality import Locality, Reach, Window

_ZEROS, _MINUS_INFINITY, _FIRST_ROW = 0, 1, 2  # the first two rows of a pool are the two kinds of padding
USES_WORTH_KEEPING = 4
_ROW_MULTIPLE = 64  # oneDNN compiles a kernel for each new shape, so row counts are rounded up
_MAPS_ALIVE = 5  # a layer's input, a shortcut, its output, and a block of windows with its product


class Reuser:
    """The local part of one traced model at one input size, with the pools that serve one group of images."""

    def __init__(self, graph: fx.GraphModule, image: torch.Tensor) -> None:
        self.graph, self.device = graph, image.device
        locality = Locality(graph, image)
        self.maps, self.reaches, self.multiply_adds = locality.maps, locality.reaches, locality.multiply_adds
        self.pooled = {
            node
            for node, local in self.maps.items()
            if any(user not in self.maps or self.maps[user].reach is not local.reach for user in node.users)
            or any(self.maps[user].window and not self.is_pointwise(user) for user in node.users)
        }
        self.largest_map = max(local.values for local in self.maps.values())
        self.pools: dict[fx.Node, torch.Tensor] = {}
        self.holder: object = None
        """Stands for the group whose activations are in the pools."""

    def release(self) -> None:
        """Give the pools' memory back."""
        self.pools.clear()
        self.holder = None

    def is_pointwise(self, node: fx.Node) -> bool:
        return self.maps[node].window in (None, Window((1, 1), (1, 1), (0, 0), (1, 1)))

    def work_share(self, boxes: np.ndarray) -> float:
        """The share of the model's multiply-adds that the average pair of these boxes still needs."""
        left = {}
        for reach in self.reaches:
            rows, columns = (flags.astype(np.float32) for flags in reach.touched(boxes))
            left[reach] = float(((rows @ rows.T) * (columns @ columns.T)).mean() / np.prod(reach.size))
        saved = sum(local.multiply_adds * (1 - left[local.reach]) for local in self.maps.values())
        return 1 - saved / max(self.multiply_adds, 1)

    def bytes_an_image(self, boxes: np.ndarray) -> int:
        kept = {reach: _Index(reach, boxes, 0).rows_an_image for reach in self.reaches}
        return sum(4 * kept[self.maps[node].reach] * self.maps[node].channels for node in self.pooled)

    def bytes_a_view(self) -> int:
        """For each view of a batch: its rows in the pools, and the maps and windows that are alive during a layer."""
        return 4 * (sum(self.maps[node].values for node in self.pooled) + _MAPS_ALIVE * self.largest_map)

    def reserve(self, rows: dict[Reach, int]) -> None:
        """Pools outlive their images, because on a CPU touching fresh memory costs as much as a few views."""
        wanted = {node: rows[self.maps[node].reach] for node in self.pooled}
        if all(node in self.pools and len(self.pools[node]) >= count for node, count in wanted.items()):
            return
        self.pools.clear()
        for node, count in wanted.items():
            pool = self.pools[node] = torch.empty(count, self.maps[node].channels, device=self.device)
            pool[_ZEROS].fill_(0)
            pool[_MINUS_INFINITY].fill_(-torch.inf)


@dataclass
class _Placement:
    """For one batch and one reach: the pool row at each position [V, h, w], and the positions to compute."""

    rows: np.ndarray
    changed: np.ndarray  # flat positions, with the last repeated up to a round count
    start: int


class _Index:
    """For one reach: which pool row holds each position of each kept view. Slot -1 is the clean image."""

    def __init__(self, reach: Reach, boxes: np.ndarray, images: int) -> None:
        rows, columns = reach.touched(np.vstack([boxes, np.zeros(4, int)]))
        self.rows, self.columns = rows, columns
        self.area = reach.size[0] * reach.size[1]
        self.rows_an_image = self.area + int(rows.sum(1) @ columns.sum(1))
        self.kept = np.empty((images, len(boxes) + 1, *reach.size), np.int32)
        self.used = _FIRST_ROW

    def place(self, image: np.ndarray, first: np.ndarray, second: np.ndarray, known: np.ndarray) -> _Placement:
        if not known[image, NO_MASK].all():
            rows = np.empty((len(image), *self.kept.shape[2:]), np.int32)
            changed = np.ones(rows.shape, bool)
        else:
            in_first = self.rows[first][:, :, None] & self.columns[first][:, None, :]
            in_second = self.rows[second][:, :, None] & self.columns[second][:, None, :]
            has_first, has_second = known[image, first], known[image, second]
            rows = self.kept[image, np.where(has_first, first, NO_MASK)]
            np.copyto(rows, self.kept[image, np.where(has_second, second, NO_MASK)], where=in_second)
            changed = (in_first & (in_second | ~has_first[:, None, None])) | (in_second & ~has_second[:, None, None])
        positions = np.flatnonzero(changed)
        rows.reshape(-1)[positions] = np.arange(self.used, self.used + len(positions), dtype=np.int32)
        count = max(-(-len(positions) // _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
        filler = np.full(count - len(positions), positions[-1] if len(positions) else 0)
        return _Placement(rows, np.concatenate([positions, filler]), self.used)

    def keep(self, image: np.ndarray, mask: np.ndarray, placement: _Placement) -> None:
        self.kept[image, mask] = placement.rows
        self.used = max(self.used, int(placement.rows.max()) + 1)


class ReusedViews:
    """The views of a group of images. Only one group at a time has its activations in a `Reuser`'s pools."""

    def __init__(self, reuser: Reuser, images: torch.Tensor, boxes: np.ndarray, fill: torch.Tensor, batch: int) -> None:
        self.reuser, self.fill = reuser, fill.reshape(1, -1)
        self.pixels = images.permute(0, 2, 3, 1).reshape(len(images), -1, images.shape[1])
        self._boxes, self._batch, self._token = boxes, batch, object()
        self.take_pools()

    def take_pools(self) -> None:
        """Fill the pools with the clean images' activations, unless they are there. Call it before scoring."""
        reuser, count = self.reuser, len(self.pixels)
        if reuser.holder is self._token:
            return
        reuser.holder = None
        self.indexes = {reach: _Index(reach, self._boxes, count) for reach in reuser.reaches}
        self.known = np.zeros((count, len(self._boxes) + 1), bool)
        reuser.reserve(
            {
                reach: _FIRST_ROW + count * index.rows_an_image + self._batch * index.area + _ROW_MULTIPLE
                for reach, index in self.indexes.items()
            }
        )
        parts = np.array_split(np.arange(count), -(-count // self._batch))
        self.clean = torch.cat([self._compute(p, np.full(len(p), NO_MASK), np.full(len(p), NO_MASK)) for p in parts])
        reuser.holder = self._token

    def __call__(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
        logits = self.clean[upload(image, self.reuser.device)]
        masked = np.flatnonzero((first != NO_MASK) | (second != NO_MASK))
        if len(masked):
            logits[upload(masked, self.reuser.device)] = self._compute(image[masked], first[masked], second[masked])
        return logits

    def worth_keeping(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The images and masks [K, 2] of the one-mask views that are not kept, though these pairs would pay for them.

        That happens when another evaluation has scored the one-mask views, in a group of its own.
        """
        uses, pairs = np.zeros(self.known.shape, int), first != second
        np.add.at(uses, (np.tile(image[pairs], 2), np.append(first[pairs], second[pairs])), 1)
        return np.argwhere((uses >= USES_WORTH_KEEPING) & ~self.known)

    def _compute(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
        placements = {reach: index.place(image, first, second, self.known) for reach, index in self.indexes.items()}
        at_input = self.reuser.reaches[0]
        changed = placements[at_input].changed
        if self.known[image, NO_MASK].all():
            pixels = self.fill.expand(len(changed), self.pixels.shape[2]).contiguous()
        else:
            pixels = self.pixels[upload(image, self.reuser.device)].flatten(0, 1)[upload(changed, self.reuser.device)]
        logits = _Pass(self.reuser, placements).run(pixels)
        # Rows are kept only for a batch of new one-mask views: the pools have room for each of those once.
        distinct = len(np.unique(image * self.known.shape[1] + first % self.known.shape[1])) == len(image)
        if (first == second).all() and distinct and not self.known[image, first].any():
            for reach, index in self.indexes.items():
                index.keep(image, first, placements[reach])
            self.known[image, first] = True
        return logits


class _Pass(fx.Interpreter):
    """One batch through the graph. A local node's value is its changed rows [P, C]; any other's is as usual."""

    def __init__(self, reuser: Reuser, placements: dict[Reach, _Placement]) -> None:
        super().__init__(reuser.graph)
        self.extra_traceback = False
        self.reuser, self.maps, self.placements = reuser, reuser.maps, placements

    def run_node(self, node: fx.Node) -> Any:
        local = self.maps.get(node)
        if local is None:
            return self._call(node, self._whole)
        if node.op == "placeholder":
            rows = super().run_node(node)
        elif local.window is None:
            out = self._call(node, lambda source: self._strip(source, local.reach))
            rows = (out.permute(0, 2, 3, 1) if local.channels_first else out).reshape(-1, local.channels)
        else:
            rows = self._slide(node, local.window, local.reach)
        if node in self.reuser.pooled:
            start = self.placements[local.reach].start
            self.reuser.pools[node][start : start + len(rows)] = rows
        return rows

    def _call(self, node: fx.Node, convert: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda source: convert(source) if source in self.maps else self.env[source]
        )
        return getattr(self, node.op)(node.target, args, kwargs)

    def _gather(self, node: fx.Node, rows: np.ndarray) -> torch.Tensor:
        return self.reuser.pools[node].index_select(0, upload(rows.reshape(-1), self.reuser.device))

    def _whole(self, node: fx.Node) -> torch.Tensor:
        rows = self.placements[self.maps[node].reach].rows
        whole = self._gather(node, rows).view(*rows.shape, -1)
        return whole.permute(0, 3, 1, 2) if self.maps[node].channels_first else whole

    def _strip(self, node: fx.Node, reach: Reach) -> torch.Tensor:
        """The node's values at `reach`'s changed positions, as an image one position wide."""
        local = self.maps[node]
        if local.reach is reach:
            rows = self.env[node]
        else:
            rows = self._gather(node, self.placements[local.reach].rows.reshape(-1)[self.placements[reach].changed])
        strip = rows.view(1, -1, 1, local.channels)
        return strip.permute(0, 3, 1, 2) if local.channels_first else strip

    def _slide(self, node: fx.Node, window: Window, reach: Reach) -> torch.Tensor:
        module, source = self.fetch_attr(str(node.target)), node.all_input_nodes[0]
        changed, channels = self.placements[reach].changed, self.maps[source].channels
        pooling = type(module) is nn.MaxPool2d and not module.ceil_mode
        if self.reuser.is_pointwise(node) and isinstance(module, Conv) and module.groups == 1:
            taps, width = None, channels
        elif pooling or (isinstance(module, Conv) and module.groups == 1):
            taps = self._taps(self.maps[source].reach, reach, window, _MINUS_INFINITY if pooling else _ZEROS)
            width = taps.shape[1] * channels
        elif self.reuser.is_pointwise(node):
            return module(self._strip(source, reach)).permute(0, 2, 3, 1).flatten(0, 2)
        else:
            whole = module(self._whole(source)).permute(0, 2, 3, 1).flatten(0, 2)
            return whole.index_select(0, upload(changed, self.reuser.device))
        out = torch.empty(len(changed), self.maps[node].channels, device=self.reuser.device)
        if out.is_cpu:
            block = 1024 if width <= 1152 else 512  # what stays in the cache
        else:
            block = max(len(self.placements[reach].rows) * self.reuser.largest_map // width, _ROW_MULTIPLE)
        for start in range(0, len(changed), block):
            part = slice(start, start + block)
            windows = self.env[source][part] if taps is None else self._gather(source, taps[part]).view(-1, width)
            out[part] = windows.view(len(windows), -1, channels).amax(1) if pooling else module.on_windows(windows)
        return out

    def _taps(self, source: Reach, target: Reach, window: Window, padding_row: int) -> np.ndarray:
        """The pool rows [P, kh * kw] under the window at each changed position."""
        down, across = window.padding
        padded = np.pad(
            self.placements[source].rows, ((0, 0), (down, down), (across, across)), constant_values=padding_row
        )
        _, height, width = padded.shape
        view, y, x = np.unravel_index(self.placements[target].changed, self.placements[target].rows.shape)
        corners = (view * height + y * window.stride[0]) * width + x * window.stride[1]
        dy, dx = (np.arange(k) * d for k, d in zip(window.kernel, window.dilation, strict=True))
        return padded.reshape(-1).take(corners[:, None] + (dy[:, None] * width + dx).reshape(-1))

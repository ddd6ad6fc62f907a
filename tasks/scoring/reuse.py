"""Reuse of a CNN's activations between the masked views of an image.

A mask changes only a box of each feature map. The view with masks i and j equals the one-mask view i outside j's box,
and view j outside i's box, so only the overlap is computed. One-mask views come from the unmasked image likewise.

A feature map is held as rows, one per position. Maps that later views need live in matrices called pools, and a
`PoolIndex` says which pool row stands at each position of each view. A convolution is then a gather and one matrix
product over the changed positions of a whole batch, whatever the shapes of their boxes.
"""

from typing import Any

import numpy as np
import torch
from torch import fx, nn

from tasks.core.boxes import NO_MASK
from tasks.core.devices import upload
from tasks.scoring.layers import Conv
from tasks.scoring.locality import Locality, Reach, Window
from tasks.scoring.pool_index import FIRST_FREE_ROW, MINUS_INFINITY_ROW, ROW_MULTIPLE, ZEROS_ROW, Placement, PoolIndex

USES_WORTH_KEEPING = 4  # a one-mask view is computed and kept if at least this many pairs would build on it
_MAPS_ALIVE = 5  # a layer's input, a shortcut, its output, and a block of windows with its product


class Reuser:
    """Holds a traced CNN and the buffers (pools) that cache its activations between masked copies of an image.

    It knows each feature map's receptive fields at one input size, and so which positions a mask can change. The
    buffers serve one batch of images at a time.
    """

    def __init__(self, graph: fx.GraphModule, image: torch.Tensor) -> None:
        self.graph = graph
        self.device = image.device
        locality = Locality(graph, image)
        self.maps = locality.maps
        self.reaches = locality.reaches
        self.multiply_adds = locality.multiply_adds
        self.pooled = {node for node in self.maps if self._needs_a_pool(node)}
        self.largest_map = max(local.values for local in self.maps.values())
        self.pools: dict[fx.Node, torch.Tensor] = {}
        self.holder: object = None
        """A token for the group of images whose activations are in the pools."""

    def _needs_a_pool(self, node: fx.Node) -> bool:
        """Return whether a feature map must be cached, because a later layer may read its unchanged positions too."""
        reach = self.maps[node].reach
        return any(
            user not in self.maps or self.maps[user].reach is not reach or not self.is_pointwise(user)
            for user in node.users
        )

    def release(self) -> None:
        """Free the memory of the stored activations."""
        self.pools.clear()
        self.holder = None

    def is_pointwise(self, node: fx.Node) -> bool:
        """Return whether a graph node reads only the same position of its input, as a 1x1 convolution does."""
        return self.maps[node].window in (None, Window((1, 1), (1, 1), (0, 0), (1, 1)))

    def work_share(self, boxes: np.ndarray) -> float:
        """Return the share of the model's multiply-adds that an average pair of these masks still needs with reuse."""
        left = {}
        for reach in self.reaches:
            rows, columns = (flags.astype(np.float32) for flags in reach.touched(boxes))
            left[reach] = float(((rows @ rows.T) * (columns @ columns.T)).mean() / np.prod(reach.size))
        saved = sum(local.multiply_adds * (1 - left[local.reach]) for local in self.maps.values())
        return 1 - saved / max(self.multiply_adds, 1)

    def bytes_per_image(self, boxes: np.ndarray) -> int:
        """Return the bytes needed to keep one image's activations, both unmasked and under each mask alone."""
        kept = {reach: PoolIndex(reach, boxes, 0).rows_per_image for reach in self.reaches}
        return sum(4 * kept[self.maps[node].reach] * self.maps[node].channels for node in self.pooled)

    def bytes_per_view(self) -> int:
        """Return the working bytes per masked image in a batch: its stored activations and one layer's temporaries."""
        return 4 * (sum(self.maps[node].values for node in self.pooled) + _MAPS_ALIVE * self.largest_map)

    def reserve(self, rows: dict[Reach, int]) -> None:
        """Allocate the buffers that cache activations, unless the existing ones are all large enough.

        `rows` gives the number of rows needed by the feature maps with each receptive field. Buffers are reused from
        one batch of images to the next, because on a CPU fresh memory costs as much as a few forward passes.
        """
        wanted = {node: rows[self.maps[node].reach] for node in self.pooled}
        if all(node in self.pools and len(self.pools[node]) >= count for node, count in wanted.items()):
            return
        self.pools.clear()
        for node, count in wanted.items():
            pool = self.pools[node] = torch.empty(count, self.maps[node].channels, device=self.device)
            pool[ZEROS_ROW].fill_(0)
            pool[MINUS_INFINITY_ROW].fill_(-torch.inf)


class ReusedViews:
    """Computes a CNN's logits for some images under masks, recomputing only the activations that the masks change.

    The others are copied from earlier passes over the same images. The buffers that hold them belong to the `Reuser`,
    and serve one instance of this class at a time.
    """

    def __init__(self, reuser: Reuser, images: torch.Tensor, boxes: np.ndarray, fill: torch.Tensor, batch: int) -> None:
        self.reuser = reuser
        self.fill = fill.reshape(1, -1)
        self.pixels = images.permute(0, 2, 3, 1).reshape(len(images), -1, images.shape[1])
        self._boxes = boxes
        self._batch = batch
        self._token = object()
        self.take_pools()

    def take_pools(self) -> None:
        """Compute and store the unmasked images' activations, unless they are still in the shared buffers.

        Call this before asking for logits, since other images may have used the buffers in the meantime.
        """
        reuser = self.reuser
        count = len(self.pixels)
        if reuser.holder is self._token:
            return
        reuser.holder = None
        self.indexes = {reach: PoolIndex(reach, self._boxes, count) for reach in reuser.reaches}
        self.known = np.zeros((count, len(self._boxes) + 1), bool)
        reuser.reserve(
            {
                reach: FIRST_FREE_ROW + count * index.rows_per_image + self._batch * index.area + ROW_MULTIPLE
                for reach, index in self.indexes.items()
            }
        )
        parts = np.array_split(np.arange(count), -(-count // self._batch))
        self.clean = torch.cat([self._compute(p, np.full(len(p), NO_MASK), np.full(len(p), NO_MASK)) for p in parts])
        reuser.holder = self._token

    def __call__(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
        """Return logits [V, classes] for the images [V] under the masks `first` [V] and `second` [V]."""
        logits = self.clean[upload(image, self.reuser.device)]
        masked = np.flatnonzero((first != NO_MASK) | (second != NO_MASK))
        if len(masked):
            logits[upload(masked, self.reuser.device)] = self._compute(image[masked], first[masked], second[masked])
        return logits

    def worth_keeping(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the (image, mask) rows whose activations under that single mask are worth computing and caching first.

        The arguments describe the masked images that are about to run: `image[v]` under the masks `first[v]` and
        `second[v]`. An (image, mask) is returned if it occurs in several of them and is not cached yet.
        """
        uses = np.zeros(self.known.shape, int)
        pairs = first != second
        np.add.at(uses, (np.tile(image[pairs], 2), np.append(first[pairs], second[pairs])), 1)
        return np.argwhere((uses >= USES_WORTH_KEEPING) & ~self.known)

    def _compute(self, image: np.ndarray, first: np.ndarray, second: np.ndarray) -> torch.Tensor:
        """Return the logits of a batch of masked images, computing only the activations that are not cached.

        The new activations are cached too if every entry is a different image and single mask that is not cached yet.
        """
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
    """An fx interpreter that runs a batch of masked images, computing only the positions that the masks change.

    A feature map with bounded receptive fields is passed between nodes as a matrix [changed positions, channels]. Other
    nodes have their usual values.
    """

    def __init__(self, reuser: Reuser, placements: dict[Reach, Placement]) -> None:
        super().__init__(reuser.graph)
        self.extra_traceback = False
        self.reuser = reuser
        self.maps = reuser.maps
        self.placements = placements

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
        """Run a graph node as usual, after `convert` has turned each feature map among its inputs into a tensor."""
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda source: convert(source) if source in self.maps else self.env[source]
        )
        return getattr(self, node.op)(node.target, args, kwargs)

    def _gather(self, node: fx.Node, rows: np.ndarray) -> torch.Tensor:
        """Return the given rows of a feature map's stored activations, which have one row per position."""
        return self.reuser.pools[node].index_select(0, upload(rows.reshape(-1), self.reuser.device))

    def _whole(self, node: fx.Node) -> torch.Tensor:
        """Assemble a node's complete feature maps for the batch, from kept and newly computed positions."""
        rows = self.placements[self.maps[node].reach].rows
        whole = self._gather(node, rows).view(*rows.shape, -1)
        return whole.permute(0, 3, 1, 2) if self.maps[node].channels_first else whole

    def _strip(self, node: fx.Node, reach: Reach) -> torch.Tensor:
        """Return a node's values at the positions to recompute, as one feature map that is a single column wide.

        The positions are those that the masks change in feature maps with the receptive fields `reach`.
        """
        local = self.maps[node]
        if local.reach is reach:
            rows = self.env[node]
        else:
            rows = self._gather(node, self.placements[local.reach].rows.reshape(-1)[self.placements[reach].changed])
        strip = rows.view(1, -1, 1, local.channels)
        return strip.permute(0, 3, 1, 2) if local.channels_first else strip

    def _slide(self, node: fx.Node, window: Window, reach: Reach) -> torch.Tensor:
        """Compute a convolution or pooling layer's outputs [positions, channels] where the masks have changed them."""
        module = self.fetch_attr(str(node.target))
        source = node.all_input_nodes[0]
        changed = self.placements[reach].changed
        channels = self.maps[source].channels
        pooling = type(module) is nn.MaxPool2d and not module.ceil_mode
        if self.reuser.is_pointwise(node) and isinstance(module, Conv) and module.groups == 1:
            taps = None
            width = channels
        elif pooling or (isinstance(module, Conv) and module.groups == 1):
            taps = self._taps(self.maps[source].reach, reach, window, MINUS_INFINITY_ROW if pooling else ZEROS_ROW)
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
            block = max(len(self.placements[reach].rows) * self.reuser.largest_map // width, ROW_MULTIPLE)
        for start in range(0, len(changed), block):
            part = slice(start, start + block)
            windows = self.env[source][part] if taps is None else self._gather(source, taps[part]).view(-1, width)
            out[part] = windows.view(len(windows), -1, channels).amax(1) if pooling else module.on_windows(windows)
        return out

    def _taps(self, source: Reach, target: Reach, window: Window, padding_row: int) -> np.ndarray:
        """Find the cached activations that a convolution or pooling layer reads for each output that it must recompute.

        Return their row numbers in the cache, as [output positions, kernel height * kernel width].
        """
        down, across = window.padding
        padded = np.pad(
            self.placements[source].rows, ((0, 0), (down, down), (across, across)), constant_values=padding_row
        )
        _, height, width = padded.shape
        view, y, x = np.unravel_index(self.placements[target].changed, self.placements[target].rows.shape)
        corners = (view * height + y * window.stride[0]) * width + x * window.stride[1]
        dy, dx = (np.arange(k) * d for k, d in zip(window.kernel, window.dilation, strict=True))
        return padded.reshape(-1).take(corners[:, None] + (dy[:, None] * width + dx).reshape(-1))

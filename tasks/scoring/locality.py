"""Which input pixels each position of each feature map can see, derived from a traced model's modules.

Only operations known to be local are followed. Anything else (group norm, squeeze-and-excitation, attention,
global pooling) ends the local part of the graph, and runs on whole maps.
"""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm import layers as timm_layers
from torch import fx, nn

from tasks.core.sizes import Size
from tasks.scoring.layers import Conv, Linear

_ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh, timm_layers.GELU),
    *(F.relu, F.gelu, F.silu, torch.relu, operator.add, operator.mul, torch.add, "add", "mul", "contiguous"),
    *(operator.iadd, operator.imul),  # only graphs whose writes are harmless come this far
)


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pooling, as (down, across) pairs."""

    kernel: Size
    stride: Size
    padding: Size
    dilation: Size


@dataclass(frozen=True, eq=False)
class Reach:
    """`rows[y, Y]` is true if row y of a map can see input row Y, and likewise `columns`."""

    rows: np.ndarray
    columns: np.ndarray

    @property
    def size(self) -> Size:
        return len(self.rows), len(self.columns)

    def touched(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows [M, h] and columns [M, w] of the map that each of boxes [M, 4] can change."""
        flags = []
        for axis, seen in enumerate((self.rows, self.columns)):
            pixels = np.arange(seen.shape[1])
            inside = (pixels >= boxes[:, axis, None]) & (pixels < boxes[:, axis + 2, None])
            flags.append(inside @ seen.T)
        return flags[0], flags[1]


@dataclass(frozen=True)
class LocalMap:
    """A node whose output at a position depends on a bounded part of the input."""

    reach: Reach
    channels: int
    channels_first: bool
    window: Window | None
    multiply_adds: int

    @property
    def values(self) -> int:
        """How many numbers one view's whole map holds."""
        return self.reach.size[0] * self.reach.size[1] * self.channels


def _window(module: Any) -> Window | None:
    if not isinstance(module, Conv) and type(module) not in (nn.MaxPool2d, nn.AvgPool2d):
        return None
    values = (module.kernel_size, module.stride, module.padding, getattr(module, "dilation", 1))
    return Window(*(timm_layers.to_2tuple(value) for value in values))


def _widen(reach: Reach, window: Window, size: Size) -> Reach:
    axes = []
    for axis, seen in enumerate((reach.rows, reach.columns)):
        starts = np.arange(size[axis]) * window.stride[axis] - window.padding[axis]
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
        real = (taps >= 0) & (taps < len(seen))
        axes.append((seen[taps.clip(0, len(seen) - 1)] & real[..., None]).any(axis=1))
    return Reach(*axes)


class Locality(fx.Interpreter):
    """Runs one image through the graph, noting the local nodes in `maps` and the whole model's `multiply_adds`."""

    def __init__(self, graph: fx.GraphModule, image: torch.Tensor) -> None:
        super().__init__(graph)
        self.maps: dict[fx.Node, LocalMap] = {}
        self.multiply_adds = 0
        self.reaches: list[Reach] = []
        self.run(image)
        self.env = {}

    def _shared(self, reach: Reach) -> Reach:
        """One object for equal reaches, so that maps with the same changed positions share their indexing."""
        for known in self.reaches:
            if np.array_equal(known.rows, reach.rows) and np.array_equal(known.columns, reach.columns):
                return known
        self.reaches.append(reach)
        return reach

    def run_node(self, node: fx.Node) -> Any:
        out = super().run_node(node)
        module = self.fetch_attr(str(node.target)) if node.op == "call_module" else None
        work = out.numel() * module.weight[0].numel() if isinstance(module, Conv | Linear) else 0
        self.multiply_adds += work
        if isinstance(out, torch.Tensor) and out.ndim == 4 and (found := self._follow(node, module, out)):
            reach, first, window = found
            self.maps[node] = LocalMap(self._shared(reach), out.shape[1 if first else 3], first, window, work)
        return out

    def _follow(self, node: fx.Node, module: Any, out: torch.Tensor) -> tuple[Reach, bool, Window | None] | None:
        size = (out.shape[2], out.shape[3])
        if node.op == "placeholder":
            return Reach(np.eye(size[0], dtype=bool), np.eye(size[1], dtype=bool)), True, None
        inputs = [self.maps[source] for source in node.all_input_nodes if source in self.maps]
        if not inputs or len({(m.channels_first, m.reach.size) for m in inputs}) > 1:
            return None
        first = inputs[0].channels_first
        if not all(self._per_channel(source, first) for source in node.all_input_nodes if source not in self.maps):
            return None
        reach = Reach(
            np.logical_or.reduce([m.reach.rows for m in inputs]),
            np.logical_or.reduce([m.reach.columns for m in inputs]),
        )
        if window := _window(module):
            return (_widen(reach, window, size), True, window) if first else None
        if node.op == "call_method" and node.target == "permute":
            return (reach, not first, None) if node.args[1:] == ((0, 2, 3, 1) if first else (0, 3, 1, 2)) else None
        if node.target in (operator.iadd, operator.imul) and node.args[0] not in self.maps:
            return None
        pointwise = (node.target if module is None else type(module)) in _ELEMENTWISE
        if type(module) in (nn.BatchNorm2d, timm_layers.BatchNormAct2d):
            pointwise = first and module.running_mean is not None
        elif type(module) is timm_layers.LayerNorm2d:
            pointwise = first
        elif type(module) in (nn.LayerNorm, timm_layers.LayerNorm):
            pointwise = not first and len(module.normalized_shape) == 1
        elif isinstance(module, Linear):
            pointwise = not first
        return (reach, first, None) if pointwise else None

    def _per_channel(self, node: fx.Node, channels_first: bool) -> bool:
        """Whether the node is a constant with one value a channel, such as a layer scale."""
        value = self.env[node]
        if not _constant(node) or not isinstance(value, torch.Tensor):
            return False
        shape = (1,) * (4 - value.ndim) + tuple(value.shape)
        return value.numel() == shape[1 if channels_first else 3]


def _constant(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return True
    return node.op == "call_method" and all(source.op == "get_attr" for source in node.all_input_nodes)

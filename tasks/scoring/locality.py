"""Analysis of a traced CNN that finds which input pixels can affect each position of each feature map.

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
    *(operator.iadd, operator.imul),  # tracing has already refused graphs whose in-place writes matter
)


@dataclass(frozen=True)
class Window:
    """The sliding window of a convolution or pooling layer, with each field as a (vertical, horizontal) pair."""

    kernel: Size
    stride: Size
    padding: Size
    dilation: Size


@dataclass(frozen=True, eq=False)
class Reach:
    """The receptive field of every position of a feature map, stored separately for rows and columns.

    `rows[y, Y]` is true if row y of the map depends on row Y of the input image, and likewise for `columns`.
    """

    rows: np.ndarray
    columns: np.ndarray

    @property
    def size(self) -> Size:
        """The feature map's height and width."""
        return len(self.rows), len(self.columns)

    def touched(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return flags of the feature map's rows [M, h] and columns [M, w] that each of the boxes [M, 4] can change."""
        flags = []
        for axis, seen in enumerate((self.rows, self.columns)):
            pixels = np.arange(seen.shape[1])
            inside = (pixels >= boxes[:, axis, None]) & (pixels < boxes[:, axis + 2, None])
            flags.append(inside @ seen.T)
        return flags[0], flags[1]


@dataclass(frozen=True)
class LocalMap:
    """The description of a feature map in which each position depends on a bounded part of the input image."""

    reach: Reach
    channels: int
    channels_first: bool
    window: Window | None
    multiply_adds: int

    @property
    def values(self) -> int:
        """The number of elements in this feature map, for one image."""
        return self.reach.size[0] * self.reach.size[1] * self.channels


def _window(module: Any) -> Window | None:
    """Return a convolution or pooling layer's sliding window, or None for any other layer."""
    if not isinstance(module, Conv) and type(module) not in (nn.MaxPool2d, nn.AvgPool2d):
        return None
    values = (module.kernel_size, module.stride, module.padding, getattr(module, "dilation", 1))
    return Window(*(timm_layers.to_2tuple(value) for value in values))


def _widen(reach: Reach, window: Window, size: Size) -> Reach:
    """Return the receptive fields after a sliding-window layer, from those of its input and its output's size."""
    axes = []
    for axis, seen in enumerate((reach.rows, reach.columns)):
        starts = np.arange(size[axis]) * window.stride[axis] - window.padding[axis]
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
        real = (taps >= 0) & (taps < len(seen))
        axes.append((seen[taps.clip(0, len(seen) - 1)] & real[..., None]).any(axis=1))
    return Reach(*axes)


class Locality(fx.Interpreter):
    """An fx interpreter that runs one image through a CNN to find the feature maps with bounded receptive fields.

    Those maps are in `maps`, their distinct receptive fields in `reaches`, and the whole model's cost per image in
    `multiply_adds`.
    """

    def __init__(self, graph: fx.GraphModule, image: torch.Tensor) -> None:
        super().__init__(graph)
        self.maps: dict[fx.Node, LocalMap] = {}
        self.multiply_adds = 0
        self.reaches: list[Reach] = []
        self.run(image)
        self.env = {}

    def _shared(self, reach: Reach) -> Reach:
        """Return the known `Reach` object with the same receptive fields as this one, or add this one and return it.

        Feature maps that have the same object can share one lookup table for their cached activations.
        """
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
        is_feature_map = isinstance(out, torch.Tensor) and out.ndim == 4
        found = self._follow(node, module, out) if is_feature_map else None
        if found is not None:
            reach, channels_first, window = found
            channels = out.shape[1 if channels_first else 3]
            self.maps[node] = LocalMap(self._shared(reach), channels, channels_first, window, work)
        return out

    def _follow(self, node: fx.Node, module: Any, out: torch.Tensor) -> tuple[Reach, bool, Window | None] | None:
        """Work out the receptive fields of a graph node's output from those of its inputs.

        Return them with whether the output has its channels first, and with the node's sliding window, if any. Return
        None if the node may mix positions in a way that this class cannot follow.
        """
        size = (out.shape[2], out.shape[3])
        if node.op == "placeholder":
            return Reach(np.eye(size[0], dtype=bool), np.eye(size[1], dtype=bool)), True, None
        inputs = [self.maps[source] for source in node.all_input_nodes if source in self.maps]
        if not inputs or len({(local.channels_first, local.reach.size) for local in inputs}) > 1:
            return None
        channels_first = inputs[0].channels_first
        other_inputs = [source for source in node.all_input_nodes if source not in self.maps]
        if not all(self._per_channel(source, channels_first) for source in other_inputs):
            return None
        reach = Reach(
            np.logical_or.reduce([local.reach.rows for local in inputs]),
            np.logical_or.reduce([local.reach.columns for local in inputs]),
        )
        if (window := _window(module)) is not None:
            return (_widen(reach, window, size), True, window) if channels_first else None
        if node.op == "call_method" and node.target == "permute":
            to_other_layout = (0, 2, 3, 1) if channels_first else (0, 3, 1, 2)
            return (reach, not channels_first, None) if node.args[1:] == to_other_layout else None
        if node.target in (operator.iadd, operator.imul) and node.args[0] not in self.maps:
            return None
        return (reach, channels_first, None) if _is_pointwise(node, module, channels_first) else None

    def _per_channel(self, node: fx.Node, channels_first: bool) -> bool:
        """Return whether a graph node is a constant with one value per channel, such as a layer scale."""
        value = self.env[node]
        if not _constant(node) or not isinstance(value, torch.Tensor):
            return False
        shape = (1,) * (4 - value.ndim) + tuple(value.shape)
        return value.numel() == shape[1 if channels_first else 3]


def _is_pointwise(node: fx.Node, module: Any, channels_first: bool) -> bool:
    """Return whether a graph node treats each position of a feature map separately, given the map's layout."""
    if type(module) in (nn.BatchNorm2d, timm_layers.BatchNormAct2d):
        return channels_first and module.running_mean is not None
    if type(module) is timm_layers.LayerNorm2d:
        return channels_first
    if type(module) in (nn.LayerNorm, timm_layers.LayerNorm):
        return not channels_first and len(module.normalized_shape) == 1
    if node.target is F.layer_norm:
        normalised = node.args[1]
        return not channels_first and isinstance(normalised, tuple | list) and len(normalised) == 1
    if isinstance(module, Linear):
        return not channels_first
    operation = node.target if module is None else type(module)
    return operation in _ELEMENTWISE


def _constant(node: fx.Node) -> bool:
    """Return whether a graph node is a weight or buffer, or the result of a method called on those alone."""
    if node.op == "get_attr":
        return True
    return node.op == "call_method" and all(source.op == "get_attr" for source in node.all_input_nodes)

"""Faster, inference-only replacements for linear and convolution layers.

On a CPU they call oneDNN directly, with the activation fused in. PyTorch's own float32 linear layer goes to
MKL, which on some AMD processors runs at under half of oneDNN's speed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import StdConv2d
from torch import nn

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ACTIVATIONS: dict[str, Any] = {"none": lambda x: x, "relu": F.relu_, "gelu": F.gelu}


def _use_onednn(x: torch.Tensor) -> bool:
    if torch.compiler.is_compiling():  # the compiler chooses its own kernels
        return False
    return _ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str = "none") -> torch.Tensor:
    """Apply a linear layer and then an activation ("none", "relu" or "gelu"), in one oneDNN call where possible."""
    if _use_onednn(x):
        algorithm = "none" if activation == "gelu" else ""
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


class Linear(nn.Module):
    """An inference-only linear layer with an optional fused activation.

    It shares the original layer's parameters, so it stays up to date during training.
    """

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight = source.weight
        self.bias = source.bias
        self.in_features = source.in_features
        self.out_features = source.out_features
        self.activation = "none"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias, self.activation)


class Conv(nn.Module):
    """An inference-only convolution with weight standardisation, batch norm and activation folded in.

    The folded weights are a copy, so call `refresh` after the original layers' weights change.
    """

    def __init__(self, source: nn.Conv2d) -> None:
        super().__init__()
        self.source = source
        self.norm: nn.BatchNorm2d | None = None
        self.activation = "none"
        self.kernel_size = source.kernel_size
        self.stride = source.stride
        self.dilation = source.dilation
        self.padding: Any = source.padding
        self.groups = source.groups
        self.refresh()

    @property
    def weight(self) -> torch.Tensor:
        """The original layer's unfolded weight, for code that reads a layer's weights instead of calling it."""
        return self.source.weight

    @property
    def bias(self) -> torch.Tensor | None:
        return self.source.bias

    @torch.no_grad()
    def refresh(self) -> None:
        """Recompute the folded kernel and bias from the original layers' current weights."""
        weight = self.source.weight.detach()
        bias = self.source.bias
        if isinstance(self.source, StdConv2d):
            variance, mean = torch.var_mean(weight, dim=(1, 2, 3), correction=0, keepdim=True)
            weight = (weight - mean) * torch.rsqrt(variance + self.source.eps)
        self.shift = None if bias is None else bias.detach()
        norm = self.norm
        if norm is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            weight, self.shift = (
                None if tensor is None else tensor.data  # type: ignore[assignment]
                for tensor in nn.utils.fuse_conv_bn_weights(
                    weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                )
            )
        self.kernel = weight.contiguous(memory_format=torch.channels_last)
        self._packed: torch.Tensor | None = None

    def on_windows(self, windows: torch.Tensor) -> torch.Tensor:
        """Compute the convolution at P output positions, from the input values that lie under the kernel at each.

        `windows` is [P, kernel height * kernel width * input channels], and the result is [P, output channels]. Grouped
        convolutions are not supported.
        """
        matrix = self.kernel.permute(0, 2, 3, 1).reshape(len(self.kernel), -1)
        return linear(windows, matrix, self.shift, self.activation)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not _use_onednn(x):
            out = F.conv2d(x, self.kernel, self.shift, self.stride, self.padding, self.dilation, self.groups)
            return _ACTIVATIONS[self.activation](out)
        x = x.contiguous(memory_format=torch.channels_last)
        geometry = (self.padding, self.stride, self.dilation, self.groups)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self.kernel, *geometry, list(x.shape))
        algorithm = "none" if self.activation == "gelu" else ""
        return torch.ops.mkldnn._convolution_pointwise(
            x, self._packed, self.shift, *geometry, self.activation, [], algorithm
        )

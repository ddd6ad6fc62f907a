"""Inference-only stand-ins for linear and convolution layers.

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
    if _use_onednn(x):
        algorithm = "none" if activation == "gelu" else ""
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


class Linear(nn.Module):
    """Shares its source's parameters, so it follows them through training."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = source.weight, source.bias
        self.in_features, self.out_features = source.in_features, source.out_features
        self.activation = "none"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight, self.bias, self.activation)


class Conv(nn.Module):
    """A convolution with its weight standardisation and the batch norm after it worked into the weights."""

    def __init__(self, source: nn.Conv2d) -> None:
        super().__init__()
        self.source = source
        self.norm: nn.BatchNorm2d | None = None
        self.activation = "none"
        self.kernel_size, self.stride, self.dilation = source.kernel_size, source.stride, source.dilation
        self.padding: Any = source.padding
        self.groups = source.groups
        self.refresh()

    @property
    def weight(self) -> torch.Tensor:
        """The source's own, for code that reads a layer's weights instead of calling it."""
        return self.source.weight

    @property
    def bias(self) -> torch.Tensor | None:
        return self.source.bias

    @torch.no_grad()
    def refresh(self) -> None:
        """Take up the source layers' present weights."""
        weight, bias = self.source.weight.detach(), self.source.bias
        if isinstance(self.source, StdConv2d):
            variance, mean = torch.var_mean(weight, dim=(1, 2, 3), correction=0, keepdim=True)
            weight = (weight - mean) * torch.rsqrt(variance + self.source.eps)
        self.shift = None if bias is None else bias.detach()
        if (norm := self.norm) is not None:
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
        """Outputs [P, out] for input windows [P, kh * kw * in]. For convolutions with one group."""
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

"""Recognises layers that process each token independently of the others.

Layers are recognised by their exact class, since a subclass may do anything.
"""

from timm import layers
from torch import nn

_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Mish, nn.Hardswish),
    *(layers.DropPath, layers.GELU, layers.GELUTanh, layers.QuickGELU, layers.Sigmoid, layers.Swish, layers.Mish),
)
_OVER_FEATURES = (nn.Linear, layers.LayerScale, layers.Mlp, layers.GluMlp, layers.SwiGLU)
_NORMS = (nn.LayerNorm, nn.RMSNorm, layers.LayerNorm, layers.RmsNorm)


def keeps_tokens_apart(module: nn.Module) -> bool:
    """Return whether each output token of a module depends only on the input token at the same position."""
    return all(map(_is_tokenwise, module.modules()))


def _is_tokenwise(layer: nn.Module) -> bool:
    if type(layer) in _NORMS:
        return len(layer.normalized_shape) == 1  # type: ignore[arg-type]
    if type(layer) is layers.GluMlp:
        return layer.chunk_dim == -1
    return type(layer) in (*_ELEMENTWISE, *_OVER_FEATURES)

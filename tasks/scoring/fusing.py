"""A faster twin of a model, for inference. The model itself is never changed."""

import copy
import itertools
import threading
from typing import Any

from timm import layers as timm_layers
from torch import fx, nn

from tasks.scoring.class_token import PrefixOnlyBlock, trim_last_block
from tasks.scoring.layers import Conv, Linear

FUSED, CLASS_TOKEN = "fused layers", "the class token"
_TRACING = threading.Lock()


class _Tracer(fx.Tracer):
    """Tracing patches `nn.Module` for the whole process, so other threads (decoders, say) are let through."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        from_timm = type(module).__module__.startswith("timm.layers")
        if from_timm and not isinstance(module, timm_layers.Mlp | timm_layers.ConvNormAct):
            return True
        return isinstance(module, Conv | Linear) or super().is_leaf_module(module, name)


def _activation_name(module: nn.Module | None) -> str | None:
    if type(module) is nn.ReLU:
        return "relu"
    exact_gelu = type(module) is timm_layers.GELU or (type(module) is nn.GELU and module.approximate == "none")
    return "gelu" if exact_gelu else None


def _swap_layers(parent: nn.Module) -> None:
    for name, child in list(parent._modules.items()):
        if child is None:
            continue
        if type(child) is nn.Linear:
            setattr(parent, name, Linear(child))
        elif isinstance(child, nn.Conv2d) and type(child) in (nn.Conv2d, timm_layers.StdConv2d):
            if child.padding_mode == "zeros" and not isinstance(child.padding, str):
                setattr(parent, name, Conv(child))
        elif not isinstance(child, nn.MultiheadAttention):
            _swap_layers(child)
    mlp: Any = parent
    if type(parent) is timm_layers.Mlp and isinstance(mlp.fc1, Linear | Conv) and (fused := _activation_name(mlp.act)):
        mlp.fc1.activation, mlp.act = fused, nn.Identity()


def _fold(graph: fx.GraphModule) -> None:
    """Drop layers that do nothing, and merge each convolution with the batch norm and activation after it."""

    def module_of(node: fx.Node) -> Any:
        return graph.get_submodule(str(node.target)) if node.op == "call_module" else None

    def bypass(node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.graph.erase_node(node)

    calls = [module_of(node) for node in graph.graph.nodes]
    for node in list(graph.graph.nodes):
        module = module_of(node)
        if type(module) in (nn.Identity, nn.Dropout, timm_layers.DropPath):
            bypass(node)
            continue
        if len(node.all_input_nodes) != 1:
            continue
        before = node.all_input_nodes[0]
        conv = module_of(before)
        if not isinstance(conv, Conv) or len(before.users) != 1 or calls.count(conv) != 1 or conv.activation != "none":
            continue
        if type(module) in (nn.BatchNorm2d, timm_layers.BatchNormAct2d):
            activation = getattr(module, "act", nn.Identity())
            fused = "none" if type(activation) is nn.Identity else _activation_name(activation)
            if conv.norm is None and module.running_mean is not None:
                conv.norm = module
                conv.refresh()
                if fused:
                    conv.activation = fused
                    bypass(node)
                else:
                    node.target = f"{node.target}.act"
        elif fused := _activation_name(module):
            conv.activation = fused
            bypass(node)
    graph.recompile()


def twin(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that shares the model's tensors."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def fuse(model: nn.Module, trace: bool = True, trim: bool = True) -> nn.Module:
    """A twin with fast layers: a `GraphModule` with batch norm folded in, if the model can be traced."""
    fast = twin(model)
    _swap_layers(fast)
    if trim:
        trim_last_block(fast)
    if not trace:
        return fast.eval()
    try:
        with _TRACING:
            graph = fx.GraphModule(fast, _Tracer().trace(fast))
    except Exception:  # Tracing fails in many ways on control flow; the untraced twin is as right.
        return fast.eval()
    _fold(graph)
    return graph.eval()


def tricks_of(fast: nn.Module | None) -> set[str]:
    """The names of the tricks that are built into a twin."""
    names = {Conv: FUSED, Linear: FUSED, PrefixOnlyBlock: CLASS_TOKEN}
    return set() if fast is None else {names[type(module)] for module in fast.modules() if type(module) in names}


def refresh(fast: nn.Module) -> None:
    """Bring a twin up to date after its model's weights have changed."""
    for module in fast.modules():
        if isinstance(module, Conv):
            module.refresh()

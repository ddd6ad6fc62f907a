"""Builders of a model's twin: a faster copy for inference that shares the model's weights.

The model itself is never changed.
"""

import copy
import itertools
import logging
from typing import Any

import torch
from timm import layers as timm_layers
from torch import fx, nn

from tasks.scoring.admission import is_observed, is_stock
from tasks.scoring.class_token import PrefixOnlyBlock, looks_tokenwise, trim_last_block
from tasks.scoring.graph_tracer import Mistraced, Untraceable, traced
from tasks.scoring.layers import Conv, Linear

log = logging.getLogger(__name__)

FUSED = "fused layers"
CLASS_TOKEN = "the class token"


def _fusable_activation(module: nn.Module | None) -> str | None:
    """Return "relu" or "gelu" if the module is an activation that a linear or convolution layer can absorb."""
    if type(module) is nn.ReLU:
        return "relu"
    exact_gelu = type(module) is timm_layers.GELU or (type(module) is nn.GELU and module.approximate == "none")
    return "gelu" if exact_gelu else None


def _swap_layers(parent: nn.Module) -> None:
    """Replace the linear and convolution layers inside a module, in place, with faster inference-only ones."""
    for name, child in list(parent._modules.items()):
        if child is None:
            continue
        if type(child) is nn.Linear:
            setattr(parent, name, Linear(child))
        elif isinstance(child, nn.Conv2d) and type(child) in (nn.Conv2d, timm_layers.StdConv2d):
            if child.padding_mode == "zeros" and not isinstance(child.padding, str):
                setattr(parent, name, Conv(child))
        elif not isinstance(child, nn.MultiheadAttention | Conv):
            _swap_layers(child)
    mlp: Any = parent
    if type(parent) is timm_layers.Mlp and isinstance(mlp.fc1, Linear | Conv):
        activation = _fusable_activation(mlp.act)
        if activation is not None:
            mlp.fc1.activation = activation
            mlp.act = nn.Identity()


def _fold_layers(graph: fx.GraphModule) -> None:
    """Remove a graph's identity layers, and merge each convolution with the batch norm and activation after it."""

    def module_of(node: fx.Node) -> Any:
        return graph.get_submodule(str(node.target)) if node.op == "call_module" else None

    def bypass(node: fx.Node) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.graph.erase_node(node)

    # A layer may also run as a part of a larger module that the graph calls whole.
    called = [module_of(node) for node in graph.graph.nodes if node.op == "call_module"]
    calls = [inner for outer in called for inner in outer.modules()]
    for node in list(graph.graph.nodes):
        module = module_of(node)
        if type(module) in (nn.Identity, nn.Dropout, timm_layers.DropPath):
            bypass(node)
            continue
        if module is None or len(node.all_input_nodes) != 1:
            continue
        before = node.all_input_nodes[0]
        conv = module_of(before)
        if not isinstance(conv, Conv | Linear) or len(before.users) != 1 or calls.count(conv) != 1:
            continue
        if conv.activation != "none":
            continue
        if isinstance(conv, Conv) and type(module) in (nn.BatchNorm2d, timm_layers.BatchNormAct2d):
            activation = getattr(module, "act", nn.Identity())
            fused = "none" if type(activation) is nn.Identity else _fusable_activation(activation)
            if conv.norm is None and module.running_mean is not None:
                conv.norm = module
                conv.refresh()
                if fused:
                    conv.activation = fused
                    bypass(node)
                else:
                    node.target = f"{node.target}.act"
        elif (fused := _fusable_activation(module)) is not None:
            conv.activation = fused
            bypass(node)
    graph.recompile()


def twin(model: nn.Module) -> nn.Module:
    """Return a copy of the model, in evaluation mode, that shares the model's parameters and buffers."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def with_fast_layers(model: nn.Module, trim: bool = False) -> nn.Module:
    """Return a weight-sharing copy of the model with faster linear and convolution layers, and the same module tree.

    A model with the user's own code is copied but keeps its layers. With `trim`, a vision transformer's last block
    computes only the tokens that the head reads.
    """
    fast = twin(model)
    if is_stock(fast):
        if trim:
            trim_last_block(fast)
        _swap_layers(fast)
    return fast.eval()


def fuse(model: nn.Module, images: torch.Tensor, trim: bool = True) -> nn.Module | None:
    """Return the most optimised weight-sharing copy of the model that its structure allows, or None.

    Usually that is a traced `GraphModule` with batch norm folded into the convolutions. With `trim`, a library's vision
    transformer instead gets a last block that skips the tokens that its head ignores. A library's model that cannot be
    traced only gets faster layers. `images` are example inputs for tracing.
    """
    if is_observed(model):
        return None
    fast = twin(model)
    stock = is_stock(model)
    if stock and trim and trim_last_block(fast):
        _swap_layers(fast)
        return fast.eval()
    try:
        graph = traced(fast, images)
    except (Untraceable, Mistraced) as cause:
        log.info("the model's graph is not used: %s", cause)
        return with_fast_layers(model) if stock else None
    _swap_layers(graph)
    _fold_layers(graph)
    return graph.eval()


def is_mistraced(model: nn.Module, images: torch.Tensor) -> bool:
    """Return whether the model's traced graph or layer classes may misrepresent what the model really computes.

    An earlier release of masksweep optimised such models anyway, so the results that it stored for them are not reused.
    """
    try:
        traced(twin(model), images)
    except Untraceable:
        pass
    except Mistraced:
        return True
    return not is_stock(model) and trim_last_block(twin(model), looks_tokenwise)


def fast_paths_in(fast: nn.Module) -> set[str]:
    """Return the names of the optimisations that are built into an optimised copy of a model."""
    names = {Conv: FUSED, Linear: FUSED, PrefixOnlyBlock: CLASS_TOKEN}
    return {names[type(module)] for module in fast.modules() if type(module) in names}


def refresh_twin(fast: nn.Module) -> None:
    """Bring an optimised copy of a model up to date after the model's weights have changed."""
    for module in fast.modules():
        if isinstance(module, Conv):
            module.refresh()

"""A faster twin of a model, for inference. The model itself is never changed."""

import copy
import itertools
import logging
from typing import Any

import torch
from timm import layers as timm_layers
from torch import fx, nn

from tasks.scoring.admission import is_observed, is_stock
from tasks.scoring.class_token import PrefixOnlyBlock, looks_tokenwise, trim_last_block
from tasks.scoring.layers import Conv, Linear
from tasks.scoring.tracing import Mistraced, Untraceable, traced

log = logging.getLogger(__name__)
FUSED, CLASS_TOKEN = "fused layers", "the class token"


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
        elif not isinstance(child, nn.MultiheadAttention | Conv):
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

    # A layer may also run as a part of a larger module that the graph calls whole.
    calls = [inner for node in graph.graph.nodes if (outer := module_of(node)) is not None for inner in outer.modules()]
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


def with_fast_layers(model: nn.Module, trim: bool = False) -> nn.Module:
    """A twin with all the model's modules still in place. Only a library's model gets faster ones."""
    fast = twin(model)
    if is_stock(fast):
        if trim:
            trim_last_block(fast)
        _swap_layers(fast)
    return fast.eval()


def fuse(model: nn.Module, images: torch.Tensor, trim: bool = True) -> nn.Module | None:
    """The fastest twin that the model's structure admits, if it admits any. It takes any memory layout.

    That is a `GraphModule` with batch norm folded in, unless it is a library's model that cannot be traced or that
    gains more from the class token. `images` are any that the model takes.
    """
    if is_observed(model):
        return None
    fast, stock = twin(model), is_stock(model)
    if stock and trim and trim_last_block(fast):
        _swap_layers(fast)
        return fast.eval()
    try:
        graph = traced(fast, images)
    except (Untraceable, Mistraced) as cause:
        log.info("the model's graph is not used: %s", cause)
        return with_fast_layers(model) if stock else None
    _swap_layers(graph)
    _fold(graph)
    return graph.eval()


def is_mistraced(model: nn.Module, images: torch.Tensor) -> bool:
    """Whether a trick that trusted the model's traced graph, or its classes, could have given other logits."""
    try:
        traced(twin(model), images)
    except Untraceable:
        pass
    except Mistraced:
        return True
    return not is_stock(model) and trim_last_block(twin(model), looks_tokenwise)


def tricks_of(fast: nn.Module | None) -> set[str]:
    """The names of the tricks that are built into a twin."""
    names = {Conv: FUSED, Linear: FUSED, PrefixOnlyBlock: CLASS_TOKEN}
    return set() if fast is None else {names[type(module)] for module in fast.modules() if type(module) in names}


def refresh(fast: nn.Module) -> None:
    """Bring a twin up to date after its model's weights have changed."""
    for module in fast.modules():
        if isinstance(module, Conv):
            module.refresh()

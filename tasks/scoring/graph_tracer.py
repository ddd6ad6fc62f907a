"""Tracing of a model with torch.fx, with checks that the graph computes exactly what the model does.

A graph is accepted only if it runs the same operations as the model, and has no in-place write that matters.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from timm import layers as timm_layers
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tasks.models.outputs import WithLogits
from tasks.scoring.admission import is_stock

_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, torch.add, torch.cat, "add", "mul")
_COMPUTING_LAYERS = (nn.Conv2d, nn.Linear, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.MaxPool2d, nn.AvgPool2d)
_KNOWN_FUNCTIONS = ("torch", "timm", "torchvision", "_operator", "builtins", "math")
_PLAIN_VALUES = (torch.Tensor, torch.Size, torch.dtype, torch.device, int, float, str, slice, type(None))
_TRACING = threading.Lock()


class Untraceable(Exception):
    """Raised when torch.fx cannot turn a model's code into a graph."""


class Mistraced(Exception):
    """Raised when a model can be traced, but treating its graph's nodes as pure functions would change its output."""


class _Recorder(TorchFunctionMode):
    """A torch function mode that lists the operations applied to some images and to tensors derived from them."""

    def __init__(self, images: torch.Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[str, bool]] = []
        self._derived = {id(images): images}  # the tensors are held, so that no id is used again
        self._device = images.device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        name = getattr(func, "__name__", "")
        has_effect = made or name in ("__setitem__", "__set__")
        if has_effect and any(id(leaf) in self._derived for leaf in tree_leaves((args, kwargs))):
            self._derived |= {id(tensor): tensor for tensor in made}
            self.calls.append((name, torch.is_autocast_enabled(self._device)))
        return result


def operations(function: Callable[[torch.Tensor], object], images: torch.Tensor) -> list[tuple[str, bool]]:
    """Run a function on the images, and list the torch operations that it applies to them or to derived tensors.

    Each entry is an operation's name and whether autocast was on, in the order of the calls.
    """
    images = images.clone(memory_format=torch.contiguous_format)
    with _Recorder(images) as recorder:
        function(images)
    return recorder.calls


class _Proxy(fx.Proxy):
    """An fx proxy that records `x += y` as an in-place operation.

    fx's own proxy records it as `x = x + y`, which is a different program if x has a second name.
    """


def _in_place(function: Any) -> Callable[[fx.Proxy, Any], Any]:
    """Return a proxy method that adds an in-place operator, such as `operator.iadd`, to the traced graph."""
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


def _is_channel_count(node: Any) -> bool:
    """Tell whether a graph node is `images.shape[1]` of the graph's own input."""
    if not isinstance(node, fx.Node) or node.target is not operator.getitem or node.args[1] != 1:
        return False
    shape: Any = node.args[0]
    return shape.target is getattr and shape.args[1] == "shape" and shape.args[0].op == "placeholder"


class _Tracer(fx.Tracer):
    """An fx tracer that keeps in-place operators, buffers and library layers intact, and ignores other threads.

    Tracing patches `nn.Module` for the whole process, so calls from other threads (decoders, say) are let through.
    """

    proxy_buffer_attributes = True  # or what is computed from a buffer would be frozen into the graph

    def __init__(self, model: nn.Module, channels: int) -> None:
        super().__init__()
        self._channels = channels
        self._decides_channels = is_stock(model)
        self._thread = threading.get_ident()
        # `WithLogits` undoes a final softmax or sigmoid, so it has to see the function that such a layer calls.
        self._traces_into_softmax = isinstance(model, WithLogits)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Decide a test of the input's number of channels, with which transformers' models begin. Refuse any other."""
        test = obj.node
        compare: Any = test.target
        is_comparison = compare in (operator.eq, operator.ne) and isinstance(test.args[1], int)
        if self._decides_channels and is_comparison and _is_channel_count(test.args[0]):
            return bool(compare(self._channels, test.args[1]))
        return super().to_bool(obj)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if type(module) in (nn.Softmax, nn.Sigmoid) and self._traces_into_softmax:
            return False
        from_timm = type(module).__module__.startswith("timm.layers")
        whole = from_timm and not isinstance(module, timm_layers.Mlp | timm_layers.ConvNormAct)
        return (whole or super().is_leaf_module(module, name)) and is_stock(module)


class _Writes(fx.Interpreter):
    """An fx interpreter that notes which of its input tensors each node of a graph modifies in place."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.written: dict[fx.Node, list[fx.Node]] = {}

    def _versions(self, node: fx.Node) -> list[int]:
        """Return the version counters of a node's tensors, which go up with each in-place write.

        Tensors that were made in inference mode have no counter, and are left out.
        """
        tensors = [leaf for leaf in tree_leaves(self.env[node]) if isinstance(leaf, torch.Tensor)]
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    def run_node(self, node: fx.Node) -> Any:
        before = {source: self._versions(source) for source in node.all_input_nodes}
        result = super().run_node(node)
        home = getattr(node.target, "__module__", None) or ""
        if node.op == "call_function" and home.partition(".")[0] not in _KNOWN_FUNCTIONS:
            raise Mistraced(f"{node.name} is a function whose insides are not in the graph")
        if not all(isinstance(leaf, _PLAIN_VALUES) for leaf in tree_leaves(result)):
            raise Mistraced(f"{node.name} gives something, such as a NumPy array, whose writes cannot be seen")
        changed = [source for source, versions in before.items() if self._versions(source) != versions]
        if changed:
            self.written[node] = changed
        return result


def _makes_a_new_tensor(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Return whether a graph node is known to allocate its output.

    Any other node may return an alias of its input, and that can depend on the memory layout and the batch size.
    """
    if node.op == "call_module":
        return isinstance(graph.get_submodule(str(node.target)), _COMPUTING_LAYERS)
    return node.op in ("call_function", "call_method") and node.target in _ARITHMETIC


def _check_writes(graph: fx.GraphModule, images: torch.Tensor) -> None:
    """Raise `Mistraced` if the graph writes in place to its input, to a weight, or to a tensor that is read later.

    A write is harmless if, from then on, its memory is read only through the writing node's own result.
    """
    with torch.inference_mode(False), torch.no_grad():  # only ordinary tensors count their versions
        writes = _Writes(graph)
        writes.run(images.clone(memory_format=torch.contiguous_format))
    order = {node: position for position, node in enumerate(graph.graph.nodes)}
    roots: dict[fx.Node, set[fx.Node]] = {}  # the nodes whose memory each node's value may lie in
    for node in order:
        if node in writes.written:
            touched = set().union(*(roots[source] for source in writes.written[node]))
            read_later = any(order[user] > order[node] for old in roots if roots[old] & touched for user in old.users)
            if read_later or any(root.op in ("placeholder", "get_attr") for root in touched):
                raise Mistraced(f"{node.name} writes to a tensor that is used elsewhere")
        fresh = node not in writes.written and _makes_a_new_tensor(graph, node)
        sources = writes.written.get(node, () if fresh else node.all_input_nodes)
        roots[node] = {node}.union(*(roots[source] for source in sources))


def traced(model: nn.Module, images: torch.Tensor) -> fx.GraphModule:
    """Trace the model into a graph in which each value depends only on its node's inputs.

    The graph takes over the model's modules, so pass a copy. Raise `Untraceable` or `Mistraced` if there is no such
    graph.
    """
    try:
        expected = operations(model, images)
        with _TRACING:
            graph = fx.GraphModule(model, _Tracer(model, images.shape[1]).trace(model))
    except Exception as error:  # tracing fails in many ways on control flow
        raise Untraceable(str(error)) from error
    try:
        same = operations(graph, images) == expected
        _check_writes(graph, images)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise Untraceable(str(error)) from error
    if not same:
        raise Mistraced("it runs other operations when it is traced")
    return graph

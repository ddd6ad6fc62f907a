"""A model as a graph, but only if the graph is the whole truth: the same operations, and no hidden writes."""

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
    """The model's code cannot be written as a graph."""


class Mistraced(Exception):
    """The model has a graph, but code that took it for a plain function of its nodes would compute something else."""


class _Recorder(TorchFunctionMode):
    def __init__(self, images: torch.Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[str, bool]] = []
        self._derived, self._device = {id(images): images}, images.device.type  # held, so that no id is used again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        name = getattr(func, "__name__", "")
        if (made or name in ("__setitem__", "__set__")) and any(
            id(leaf) in self._derived for leaf in tree_leaves((args, kwargs))
        ):
            self._derived |= {id(tensor): tensor for tensor in made}
            self.calls.append((name, torch.is_autocast_enabled(self._device)))
        return result


def operations(function: Callable[[torch.Tensor], object], images: torch.Tensor) -> list[tuple[str, bool]]:
    """The operations that really run on the images and what comes of them, in order, and whether under autocast."""
    images = images.clone(memory_format=torch.contiguous_format)
    with _Recorder(images) as recorder:
        function(images)
    return recorder.calls


class _Proxy(fx.Proxy):
    """fx's own proxy records `x += y` as `x = x + y`, which is another program if x has a second name."""


def _in_place(function: Any) -> Callable[[fx.Proxy, Any], Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in _IN_PLACE:
    setattr(_Proxy, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


class _Tracer(fx.Tracer):
    """Tracing patches `nn.Module` for the whole process, so other threads (decoders, say) are let through."""

    proxy_buffer_attributes = True  # or what is computed from a buffer would be frozen into the graph

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._sees_squashes = isinstance(model, WithLogits)  # it has to see the function that such a layer calls

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self._thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if type(module) in (nn.Softmax, nn.Sigmoid) and self._sees_squashes:
            return False
        from_timm = type(module).__module__.startswith("timm.layers")
        whole = from_timm and not isinstance(module, timm_layers.Mlp | timm_layers.ConvNormAct)
        return (whole or super().is_leaf_module(module, name)) and is_stock(module)


class _Writes(fx.Interpreter):
    """Runs the graph, and notes which of its inputs each node writes to."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.written: dict[fx.Node, list[fx.Node]] = {}

    def _versions(self, node: fx.Node) -> list[int]:
        """Weights that were made in inference mode have none, but writing to them here raises."""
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
        if changed := [source for source, versions in before.items() if self._versions(source) != versions]:
            self.written[node] = changed
        return result


def _makes_a_new_tensor(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Whatever is not known to, may be a view: that can depend on the layout and the batch size."""
    if node.op == "call_module":
        return isinstance(graph.get_submodule(str(node.target)), _COMPUTING_LAYERS)
    return node.op in ("call_function", "call_method") and node.target in _ARITHMETIC


def _check_writes(graph: fx.GraphModule, images: torch.Tensor) -> None:
    """A write is harmless if, from then on, its memory is read only through the writing node's own result."""
    with torch.inference_mode(False), torch.no_grad():  # only ordinary tensors count their versions
        (writes := _Writes(graph)).run(images.clone(memory_format=torch.contiguous_format))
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
    """The model as a graph in which values depend on nothing but their inputs. It takes over the model's modules."""
    try:
        expected = operations(model, images)
        with _TRACING:
            graph = fx.GraphModule(model, _Tracer(model).trace(model))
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

"""Reading checkpoints as people save them, without ever running code from one."""

import argparse
import inspect
import pickle
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from timm.models import VisionTransformer
from torch import nn

from tasks.core.errors import InputError, some
from tasks.models import transformers_layout
from tasks.models.windows import WindowedViT

State = dict[str, torch.Tensor]
_WRAPPERS = ("state_dict_ema", "model_ema", "ema", "state_dict", "model_state_dict", "model", "net", "module")
_NUMPY_SCALAR: Any = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if culprit:
            raise InputError(
                f"{path} holds a Python object ({culprit[1]}), and loading that could run code. "
                "Save the weights alone: torch.save(model.state_dict(), path)."
            ) from error
        raise InputError(
            f"{path} is cut off, or is not a safetensors or PyTorch checkpoint. Fetch it again."
        ) from error


def read_state(path: Path) -> tuple[State, list[str]]:
    """The tensors without wrappers or prefixes, and the wrappers that were opened. EMA weights win, as in timm."""
    state, opened = _load(path), []
    while isinstance(state, Mapping) and (
        key := next((k for k in _WRAPPERS if isinstance(state.get(k), Mapping) and state[k]), None)
    ):
        state = state[key]
        opened.append(key)
    tensors = {k: v for k, v in state.items() if isinstance(v, torch.Tensor)} if isinstance(state, Mapping) else {}
    if not tensors:
        raise InputError(f"{path} holds no weights under {some(_WRAPPERS, 8)}. Save model.state_dict() itself.")
    tensors.pop("n_averaged", None)
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in tensors.items()}
    while all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}
    return tensors, opened


def adapt(state: State, model: nn.Module, where: str) -> State:
    """Rename and resize for `model`, with timm's own conversions for its architecture."""
    module = sys.modules[(VisionTransformer if isinstance(model, WindowedViT) else type(model)).__module__]
    convert = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_filter_fn", None)
    try:
        if transformers_layout.matches(state):
            state = transformers_layout.rename(state, model)
        if convert is None or not module.__name__.startswith("timm."):
            return state
        return dict(convert(state, model) if len(inspect.signature(convert).parameters) > 1 else convert(state))
    except Exception as error:
        raise InputError(f"{where} does not fit this architecture ({error!r}). Check arch: and args:.") from error


def check_fit(state: State, model: nn.Module, head_keys: set[str], where: str) -> None:
    """All but the head must match, both ways: a deeper model's checkpoint holds all of a shallower one's keys."""
    wanted = {key: value for key, value in model.state_dict().items() if key not in head_keys}
    derived = {name for name, _ in model.named_buffers()}
    problems = {
        "lacks": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "has no place in the model for": [key for key in state if key not in wanted.keys() | head_keys | derived],
        "has another shape for": [key for key in wanted if key in state and state[key].shape != wanted[key].shape],
    }
    if found := [f"{what} {some(keys, 8)}" for what, keys in problems.items() if keys]:
        raise InputError(f"{where} {'; and '.join(found)}. Check that arch: and args: describe this checkpoint.")

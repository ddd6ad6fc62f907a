"""Reading checkpoints as people save them, without ever running code from one."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digest
from tasks.models.weights import shard_names

State = dict[str, torch.Tensor]
_EMA_WRAPPERS = ("state_dict_ema", "model_ema", "ema")
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "module")
_NUMPY: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "U")),
    *((maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in _NUMPY for core in ("core", "_core")),
    # These are made as harmless stand-ins.
    *((PurePosixPath, f"{home}.{kind}Path") for home in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(
        (dict, f"{home}.AttributeDict")
        for home in (
            "pytorch_lightning.utilities.parsing",
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
        )
    ),
]


def _why_unreadable(path: Path, start: bytes, error: Exception) -> str:
    alone = "Save the weights alone: torch.save(model.state_dict(), path)."
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {path}: {error.strerror}. Check the file."
    if "TorchScript" in str(error):
        return (
            f"{path} is a TorchScript program, not a checkpoint. Save its weights: torch.jit.load(path).state_dict()."
        )
    if isinstance(error, pickle.UnpicklingError) and (culprit := re.search(r"GLOBAL (\S+)", str(error))):
        return f"{path} holds a Python object ({culprit[1]}), and loading that could run code. {alone}"
    if isinstance(error, pickle.UnpicklingError) and re.search(r"Unsupported operand (14[0-9]|15[0-2])\b", str(error)):
        return (
            f"{path} uses pickle protocol 4 or 5, which PyTorch cannot load safely. Save it without pickle_protocol=."
        )
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull."
    if start.lstrip().startswith(b"<"):
        return f"{path} is a web page, not the weights. Download the file itself."
    if isinstance(error, pickle.UnpicklingError) and "but got" in str(error):
        return f"{path} holds Python objects that cannot be loaded safely. {alone}"
    return f"{path} is cut off, or is not a safetensors or PyTorch checkpoint. Fetch it again."


def _load(path: Path) -> Any:
    start = b""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(_why_unreadable(path, start, error)) from error


def digest(path: Path) -> str:
    shards = shard_names(path)
    return digest_of([file_digest(path.with_name(name)) for name in shards]) if shards else file_digest(path)


@dataclass(frozen=True)
class Checkpoint:
    tensors: State
    ema_under: str | None
    """The key of its EMA weights, whether or not those were taken."""
    options: dict[str, Any]
    """Of the training that wrote it, as timm's train.py saves them."""
    unused_ema: str | None
    """A key that looks as if it held EMA weights, but is not known to."""

    @property
    def trained_side(self) -> int | None:
        size = self.options.get("img_size") or self.options.get("input_size")
        side = size[1] if isinstance(size, list | tuple) and len(size) == 3 else size
        return side if isinstance(side, int) else None


def read_checkpoint(path: Path, use_ema: bool = True) -> Checkpoint:
    """Without its wrappers, and the prefixes that DataParallel and torch.compile add."""
    shards = [_load(path.with_name(name)) for name in shard_names(path)]
    state = {key: value for shard in shards for key, value in shard.items()} if shards else _load(path)
    options, ema_under = state.get("args") if isinstance(state, Mapping) else None, None
    inner = [str(key) for key in state if isinstance(state[key], Mapping)] if isinstance(state, Mapping) else []
    unused_ema = next((key for key in inner if "ema" in key.split("_") and key not in _EMA_WRAPPERS), None)
    while isinstance(state, Mapping):
        present = [key for key in (*_EMA_WRAPPERS, *_WRAPPERS) if isinstance(state.get(key), Mapping) and state[key]]
        ema_under = ema_under or next((key for key in present if key in _EMA_WRAPPERS), None)
        if not (allowed := [key for key in present if use_ema or key not in _EMA_WRAPPERS]):
            break
        state = state[allowed[0]]
    tensors = {k: v for k, v in state.items() if isinstance(v, torch.Tensor)} if isinstance(state, Mapping) else {}
    if not tensors and ema_under and not use_ema:
        raise InputError(f"{path} holds only EMA weights. Remove use_ema: false.")
    if not tensors:
        keys = some((*_EMA_WRAPPERS, *_WRAPPERS), 8)
        raise InputError(f"{path} holds no weights under {keys}. Save model.state_dict() itself.")
    tensors.pop("n_averaged", None)
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in tensors.items()}
    while all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}
    options = vars(options) if isinstance(options, argparse.Namespace) else options
    return Checkpoint(tensors, ema_under, options if isinstance(options, dict) else {}, unused_ema)

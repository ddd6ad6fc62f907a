"""Reading checkpoints as people save them, without ever running code from one."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tasks.core.errors import InputError, some
from tasks.core.hashing import digest_of, file_digest
from tasks.models.records import TrainingRecord
from tasks.models.weights import other_format, shard_names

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


def _ending_by_content(path: Path, start: bytes) -> str | None:
    """The usual ending of the file's format, if its content shows it to be Keras's or NumPy's."""
    if start.startswith(b"\x89HDF"):
        return ".h5"
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "model.weights.h5" in names:
            return ".keras"
        if names and all(name.endswith(".npy") for name in names):
            return ".npz"
    return None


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
    if cause := other_format(path, _ending_by_content(path, start) or path.name):
        return cause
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
    """A model's tensors, and what the file says about them."""

    tensors: State
    ema_under: str | None
    """The key of its EMA weights, whether or not those were taken."""
    has_rare_ema_key: bool
    """The tensors lay under a key that only `any_ema_key` finds."""
    record: TrainingRecord


def _holds_weights(value: object, depth: int = 3) -> bool:
    """Whether there is a layer's matrix or kernel in it, and not just settings or a running loss."""
    if isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_weights(item, depth - 1) for item in items)
    return isinstance(value, torch.Tensor) and value.ndim > 1


def names_an_ema(key: str) -> bool:
    """Whether EMA is one of the key's words, as in ema_state_dict, EMA and emaModel, but not in schema."""
    return "ema" in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key))


def _present(state: Mapping[Any, Any], keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if isinstance(state.get(key), Mapping) and state[key]]


def _ema_keys(state: Mapping[Any, Any], any_ema_key: bool) -> list[str]:
    """The keys that hold EMA weights, the usual ones first."""
    named = [key for key in state if any_ema_key and isinstance(key, str) and names_an_ema(key)]
    rare = [key for key in named if not isinstance(state[key], torch.Tensor) and _holds_weights(state[key])]
    return _present(state, _EMA_WRAPPERS) + rare


def _innermost(state: Any, use_ema: bool, any_ema_key: bool) -> tuple[State, list[str]]:
    """The tensors inside all the wrappers, and the keys of the EMA weights that were met on the way."""
    met: list[str] = []
    while isinstance(state, Mapping):
        averaged = _ema_keys(state, any_ema_key)
        met += averaged[:1]
        allowed = (averaged if use_ema else []) + _present(state, _WRAPPERS)
        if not allowed:
            break
        state = state[allowed[0]]
    tensors = {k: v for k, v in state.items() if isinstance(v, torch.Tensor)} if isinstance(state, Mapping) else {}
    tensors.pop("n_averaged", None)
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in tensors.items()}
    while tensors and all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}
    return tensors, met


def _model_among(parts: list[Any] | tuple[Any, ...], path: Path) -> Any:
    """The model's part of a checkpoint like (model.state_dict(), optimizer.state_dict())."""
    models = [part for part in parts if _holds_weights(_innermost(part, True, True)[0])]
    if len(models) > 1:
        raise InputError(f"{path} holds {len(models)} models. Save one's state_dict() alone.")
    return models[0] if models else {}


def read_checkpoint(path: Path, use_ema: bool = True, any_ema_key: bool = False) -> Checkpoint:
    """Reads the tensors, without their wrappers and the prefixes that DataParallel and torch.compile add.

    EMA weights are looked for under the usual keys or, with `any_ema_key`, under any key that has EMA as a word.
    """
    shards = [_load(path.with_name(name)) for name in shard_names(path)]
    content = {key: value for shard in shards for key, value in shard.items()} if shards else _load(path)
    if isinstance(content, list | tuple):
        content = _model_among(content, path)
    tensors, ema_keys = _innermost(content, use_ema, any_ema_key)
    if ema_keys and use_ema:
        if not tensors:
            raise InputError(
                f"the EMA weights under '{ema_keys[0]}' in {path} do not have their layers' names. Copy them into the "
                "model and save its state_dict(), or take the other weights with use_ema: false."
            )
        plain, _ = _innermost(content, use_ema=False, any_ema_key=False)
        if tensors.keys() < plain.keys():  # many an EMA leaves out frozen layers and BatchNorm's statistics
            tensors = plain | tensors
    if not tensors and _innermost(content, use_ema=True, any_ema_key=True)[0]:
        raise InputError(f"{path} holds only EMA weights. Remove use_ema: false.")
    if not tensors:
        keys = some((*_EMA_WRAPPERS, *_WRAPPERS), 8)
        raise InputError(f"{path} holds no weights under {keys}. Save model.state_dict() itself.")
    is_rare = any(key not in _EMA_WRAPPERS for key in ema_keys)
    return Checkpoint(tensors, next(iter(ema_keys), None), is_rare, TrainingRecord(content))

"""Reads checkpoint files in the many forms that training scripts save, without ever running code from a file."""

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
from tasks.models.training_record import TrainingRecord
from tasks.models.weights import shard_names, unsupported_format_message

State = dict[str, torch.Tensor]
_EMA_KEYS = ("state_dict_ema", "model_ema", "ema")
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_NUMPY_CONSTRUCTORS: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
# What a pickled checkpoint may hold besides tensors. Creating any of these runs none of the file's code.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "U")),
    *(
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in _NUMPY_CONSTRUCTORS
        for core in ("core", "_core")
    ),
    # Paths and Lightning's hyperparameters are loaded as plainer types, which need neither that system nor library.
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
    """Return the usual file extension for a file whose content is Keras or NumPy data, and None for any other file."""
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
    """Explain why a checkpoint failed to load, with a remedy, from the error and the file's first bytes."""
    save_weights = "Save the weights alone: torch.save(model.state_dict(), path)."
    pickle_error = str(error) if isinstance(error, pickle.UnpicklingError) else ""
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {path}: {error.strerror}. Check the file."
    if "TorchScript" in str(error):
        return (
            f"{path} is a TorchScript program, not a checkpoint. Save its weights: torch.jit.load(path).state_dict()."
        )
    if culprit := re.search(r"GLOBAL (\S+)", pickle_error):
        return f"{path} holds a Python object ({culprit[1]}), and loading that could run code. {save_weights}"
    if re.search(r"Unsupported operand (14[0-9]|15[0-2])\b", pickle_error):
        return (
            f"{path} uses pickle protocol 4 or 5, which PyTorch cannot load safely. Save it without pickle_protocol=."
        )
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the weights. Fetch them with git lfs pull."
    if start.lstrip().startswith(b"<"):
        return f"{path} is a web page, not the weights. Download the file itself."
    wrong_format = unsupported_format_message(path, _ending_by_content(path, start) or path.name)
    if wrong_format:
        return wrong_format
    if "but got" in pickle_error:
        return f"{path} holds Python objects that cannot be loaded safely. {save_weights}"
    return f"{path} is cut off, or is not a safetensors or PyTorch checkpoint. Fetch it again."


def _load(path: Path) -> Any:
    """Load one safetensors or PyTorch file onto the CPU, refusing any pickled object that could run code."""
    start = b""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{":  # safetensors begins with 8 bytes of length, and then a JSON header
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(_why_unreadable(path, start, error)) from error


def digest(path: Path) -> str:
    """Return the hash of a checkpoint's content: of the file itself or, for a sharded checkpoint, of all its shards."""
    shards = shard_names(path)
    return digest_of([file_digest(path.with_name(name)) for name in shards]) if shards else file_digest(path)


@dataclass(frozen=True)
class Checkpoint:
    """The model tensors that were read from a checkpoint file, with what the file records about their training."""

    tensors: State
    ema_under: str | None
    """The key under which the file keeps EMA (moving average) weights, whether or not `tensors` are those."""
    has_rare_ema_key: bool
    """Whether EMA weights lie under an unusual key, which is only found when reading with `any_ema_key`."""
    record: TrainingRecord


def _holds_weights(value: object, depth: int = 3) -> bool:
    """Return whether an entry of a checkpoint holds model weights, meaning a tensor of two or more dimensions.

    Nested dicts, lists and tuples are searched down to `depth` levels.
    """
    if isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_weights(item, depth - 1) for item in items)
    return isinstance(value, torch.Tensor) and value.ndim > 1


def names_an_ema(key: str) -> bool:
    """Return whether "EMA" is a word in a key, as it is in ema_state_dict, EMA and emaModel, but not in schema."""
    return "ema" in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key))


def _nested_dict_keys(state: Mapping[Any, Any], keys: tuple[str, ...]) -> list[str]:
    """Return those of `keys` under which `state` has a dict that is not empty."""
    return [key for key in keys if isinstance(state.get(key), Mapping) and state[key]]


def _ema_keys(state: Mapping[Any, Any], any_ema_key: bool) -> list[str]:
    """Return the keys of a checkpoint's dict that hold EMA (moving average) weights, the usual keys first."""
    named = [key for key in state if any_ema_key and isinstance(key, str) and names_an_ema(key)]
    rare = [key for key in named if not isinstance(state[key], torch.Tensor) and _holds_weights(state[key])]
    return _nested_dict_keys(state, _EMA_KEYS) + rare


def _unwrap(state: Any, use_ema: bool, any_ema_key: bool) -> tuple[State, list[str]]:
    """Descend through a checkpoint's nested dicts to the model's tensors.

    Returns the tensors, and the keys of the EMA weights that were seen on the way down.
    """
    ema_keys_seen: list[str] = []
    while isinstance(state, Mapping):
        ema_keys = _ema_keys(state, any_ema_key)
        ema_keys_seen += ema_keys[:1]
        inner_keys = _nested_dict_keys(state, _MODEL_KEYS)
        if use_ema:
            inner_keys = ema_keys + inner_keys
        if not inner_keys:
            break
        state = state[inner_keys[0]]
    if not isinstance(state, Mapping):
        return {}, ema_keys_seen
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    tensors.pop("n_averaged", None)
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in tensors.items()}
    while tensors and all(key.startswith("module.") for key in tensors):
        tensors = {key.removeprefix("module."): value for key, value in tensors.items()}
    return tensors, ema_keys_seen


def _model_among(parts: list[Any] | tuple[Any, ...], path: Path) -> Any:
    """Return the model's part of a checkpoint that is a sequence, like (model.state_dict(), optimizer.state_dict())."""
    models = [part for part in parts if _holds_weights(_unwrap(part, use_ema=True, any_ema_key=True)[0])]
    if len(models) > 1:
        raise InputError(f"{path} holds {len(models)} models. Save the state_dict() of just one of them.")
    return models[0] if models else {}


def read_checkpoint(path: Path, use_ema: bool = True, any_ema_key: bool = False) -> Checkpoint:
    """Read a model's tensors from a checkpoint, without the prefixes that DataParallel and torch.compile add.

    With `use_ema`, EMA (moving average) weights are preferred. They are looked for under the usual keys or, with
    `any_ema_key`, under any key that has "EMA" as a word.
    """
    shards = [_load(path.with_name(name)) for name in shard_names(path)]
    content = {key: value for shard in shards for key, value in shard.items()} if shards else _load(path)
    if isinstance(content, list | tuple):
        content = _model_among(content, path)
    tensors, ema_keys = _unwrap(content, use_ema, any_ema_key)
    if ema_keys and use_ema:
        if not tensors:
            raise InputError(
                f"the EMA weights under '{ema_keys[0]}' in {path} do not have their layers' names. Copy them into the "
                "model and save its state_dict(), or take the other weights with use_ema: false."
            )
        plain, _ = _unwrap(content, use_ema=False, any_ema_key=False)
        if tensors.keys() < plain.keys():  # EMA weights often leave out frozen layers and BatchNorm's statistics
            tensors = plain | tensors
    if not tensors and _unwrap(content, use_ema=True, any_ema_key=True)[0]:
        raise InputError(f"{path} holds only EMA weights. Remove use_ema: false.")
    if not tensors:
        keys = some((*_EMA_KEYS, *_MODEL_KEYS), 8)
        raise InputError(f"{path} holds no weights under {keys}. Save model.state_dict() itself.")
    is_rare = any(key not in _EMA_KEYS for key in ema_keys)
    return Checkpoint(tensors, next(iter(ema_keys), None), is_rare, TrainingRecord(content))

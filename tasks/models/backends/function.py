"""The back end for `arch: package.module:function`, where the user's own function builds the model."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from torch import nn

from tasks.core import user_code
from tasks.core.errors import InputError
from tasks.core.hashing import digest_of, file_digest
from tasks.core.sizes import Size
from tasks.core.user_files import outside_digests
from tasks.data.preprocess import Preprocess
from tasks.models.backends.base import Backend, Config, Found
from tasks.models.backends.timm_models import converted_for_timm
from tasks.models.checkpoints import State
from tasks.models.greyscale import with_colour_input
from tasks.models.outputs import with_logit_outputs
from tasks.models.weights import Origin


def names_function(arch: str) -> bool:
    """Tell whether a sweep file's `arch` has the form package.module:function."""
    return ":" in arch and "/" not in arch


def function_named(arch: str) -> Any:
    """Import and return the function that an `arch` of the form package.module:function names."""
    module, _, name = arch.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(f"cannot import {arch}: {error!r}. Install its package or put it on PYTHONPATH.") from error


def _code_digest(arch: str) -> str:
    """Return a digest of the file that defines a user's model function, and of the user's files that it imports."""
    function = inspect.unwrap(function_named(arch))
    module = arch.partition(":")[0]
    digests = user_code.digests([module])
    lies_beside_sweep = user_code.digests([getattr(function, "__module__", None) or ""])
    if not lies_beside_sweep:
        source = inspect.getsourcefile(function)
        digests["installed"] = file_digest(Path(source)) if source else "compiled"
    installed = digests.get("installed")
    digests |= {file: digest for file, digest in outside_digests([module]).items() if digest != installed}
    return digest_of(digests) if len(digests) > 1 else next(iter(digests.values()))


class FunctionBackend(Backend):
    """Builds a model by calling the user's function with `num_classes` and the sweep file's `args`."""

    name = "function"
    is_named_in_ids = False
    runs_users_code = True

    def look_up(self, arch: str) -> Found:
        return Found(arch, code=_code_digest(arch))

    def pretrained_origin(self, found: Found) -> Origin:
        raise InputError(f"{found.name} needs weights: a checkpoint, or random.")

    def create(self, name: str, args: dict[str, Any], size: Size, outputs: int) -> nn.Module:
        model = function_named(name)(num_classes=outputs, **args)
        return with_logit_outputs(with_colour_input(model, size, is_users_own=True), size)

    def convert(self, state: State, model: nn.Module, where: str) -> State:
        return converted_for_timm(state, model, where)  # the function may well return a timm model

    def preprocessing(self, config: Config, model: nn.Module) -> Preprocess | None:
        config = (getattr(model, "pretrained_cfg", None) or getattr(model, "default_cfg", None) or {}) | config
        return Preprocess.from_timm(config) if config.get("mean") else None

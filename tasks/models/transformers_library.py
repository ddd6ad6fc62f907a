"""Imports the optional package transformers, and builds its objects from plain values that masksweep has read.

transformers is never given a repository's name, and the settings with which it could fetch or run a repository's code
are removed first.
"""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tasks.core.errors import InputError, one_line

INSTALL = "pip install --editable '.[transformers]' in masksweep's folder, on every node"
_UNWANTED_KEYS = {
    *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "transformers_weights"),
    *("transformers_version", "architectures", "id2label", "label2id", "num_labels", "problem_type"),
    *("dtype", "torch_dtype", "return_dict", "output_attentions", "output_hidden_states", "torchscript"),
}
"""Settings that could run other code, that masksweep sets itself, or that do not bear on the logits."""


def import_optional(name: str = "transformers") -> Any:
    """Import a package of masksweep's extra `transformers`, or raise `InputError` with the command that installs it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"this model needs the package {name} ({one_line(error)}). Run {INSTALL}.") from error


@contextmanager
def quietly() -> Iterator[Any]:
    """Provide the transformers module, with its progress bars and warnings off. masksweep reports faults itself."""
    transformers = import_optional()
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json's settings without those that are private or unwanted, in nested configs too."""
    return {
        key: plain_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _UNWANTED_KEYS and not key.startswith("_")
    }


def config_object(settings: dict[str, Any], **more: Any) -> Any:
    """Return transformers' configuration for a config.json's settings, which include its `model_type`."""
    settings = plain_settings(settings)
    with quietly() as transformers:
        return transformers.AutoConfig.for_model(settings.pop("model_type"), **settings, **more)


def with_weights(model_class: Any, config: Any, state: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
    """Build a model in float32 from a checkpoint's tensors, which transformers renames as its version needs.

    Returns:
        The model, and transformers' report of the `missing_keys`, `unexpected_keys` and `mismatched_keys`.
    """
    with quietly():
        loaded: tuple[Any, dict[str, Any]] = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,
        )
    return loaded

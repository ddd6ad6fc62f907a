"""`drop_path`, or stochastic depth: while a model trains, each image skips some of its residual blocks at random."""

from dataclasses import replace

from torch import nn

from tasks.core.errors import InputError
from tasks.models.model import ModelInfo


def _highest_rate(model: nn.Module) -> float:
    """Return the highest chance of being skipped among a model's blocks, as timm and transformers store it."""
    return max(float(getattr(module, "drop_prob", None) or 0) for module in model.modules())


def with_drop_path(model: ModelInfo, rate: float | None) -> ModelInfo:
    """Return the model that a training with this `drop_path` builds. It has the same weights, under the same names."""
    if rate is None or (rate == 0 and _highest_rate(model.architecture.skeleton(2)) == 0):
        return model
    args = model.architecture.args | {"drop_path_rate": rate}
    return replace(model, architecture=replace(model.architecture, args=args))


def check_drop_path(model: ModelInfo, rate: float | None) -> None:
    """Raise `InputError` if an architecture does not take this `drop_path`, or takes it and then ignores it."""
    if rate is None:
        return
    try:
        takes_effect = (_highest_rate(with_drop_path(model, rate).architecture.skeleton(2)) > 0) == (rate > 0)
    except InputError:
        takes_effect = False
    if not takes_effect:
        raise InputError(
            f"drop_path cannot be set for {model.architecture.name}, since the argument drop_path_rate gives it no "
            "DropPath layers. Give that model train: {drop_path: null}."
        )

"""Choice of a model's twin: the fastest copy that shares the model's weights and gives the same logits."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from tasks.scoring.admission import is_stock
from tasks.scoring.fast_paths import Techniques, agrees
from tasks.scoring.twins import fuse, twin, with_fast_layers

log = logging.getLogger(__name__)


def fastest_twin(
    model: nn.Module, views: torch.Tensor, expected: torch.Tensor, allowed: Techniques
) -> nn.Module | None:
    """Return the most optimised copy of the model that gives the `expected` logits for the images `views`, or None.

    It tries a copy from `fuse`, then one that only has faster layers, and then a plain copy, which can still be run on
    channels-last inputs. Each is tried only if the model's structure makes it safe.
    """
    builders: list[Callable[[], nn.Module | None]] = []
    if allowed.fuse:
        builders.append(lambda: fuse(model, views[:1], trim=allowed.class_token))
        builders.append(lambda: with_fast_layers(model) if is_stock(model) else None)
    builders.append(lambda: twin(model) if is_stock(model) else None)
    for build in builders:
        try:
            candidate = build()
        except Exception as failure:  # some models cannot be copied
            log.info("the model has no optimised copy: %s", failure)
            continue
        if candidate is not None and agrees("an optimised copy", partial(candidate, views.clone()), expected):
            return candidate
    return None

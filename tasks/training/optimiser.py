"""The optimiser for one phase of a training, with its learning-rate schedule, layer decay and gradient clipping."""

import math
import warnings
from typing import Any

import torch
from timm.optim import param_groups_layer_decay
from timm.utils import dispatch_clip_grad
from torch import nn
from torch.optim import lr_scheduler

from tasks.core.errors import InputError
from tasks.training.phases import UNMASKED, Phase
from tasks.training.recipe import DEFAULT_STEP_EPOCHS, Recipe

OptimizerState = dict[int, dict[str, torch.Tensor]]


def parameter_groups(model: nn.Module, rate: float, layer_decay: float) -> list[dict[str, Any]]:
    """Return a model's trainable parameters as optimiser groups, each with its own learning rate.

    The head gets the full `rate`, and each earlier layer gets `layer_decay` times the rate of the one after it. Weight
    decay is left to the optimiser, and so is the same for all the groups.
    """
    if layer_decay == 1:
        return [{"params": [parameter for parameter in model.parameters() if parameter.requires_grad], "lr": rate}]
    if not hasattr(model, "group_matcher"):
        raise InputError("layer_decay needs the model's group_matcher(), as timm's models have. Remove layer_decay.")
    groups = param_groups_layer_decay(model, layer_decay=layer_decay)
    return [{"params": group["params"], "lr": rate * group["lr_scale"]} for group in groups]


class Optimiser:
    """A PyTorch optimiser with its learning-rate schedule, for a training's masked or its unmasked epochs."""

    def __init__(self, model: nn.Module, recipe: Recipe, phase: Phase, steps_per_epoch: int) -> None:
        self.recipe = recipe
        self.steps_per_epoch = steps_per_epoch
        self.steps = phase.steps
        masked = phase.name != UNMASKED
        self._steps_between_drops = (recipe.step_epochs or DEFAULT_STEP_EPOCHS) * steps_per_epoch
        if masked and recipe.step_epochs is None:
            self._steps_between_drops = math.ceil(self.steps / 2)
        self.steps_taken = 0
        rate = recipe.rate(masked)
        groups = parameter_groups(model, rate, recipe.layer_decay)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._optimizer: torch.optim.Optimizer
        if recipe.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, rate, recipe.momentum, weight_decay=recipe.weight_decay)
        else:
            self._optimizer = torch.optim.AdamW(groups, rate, weight_decay=recipe.weight_decay, foreach=True)
        self._schedule = self._new_schedule()

    def _new_schedule(self) -> lr_scheduler.LRScheduler:
        recipe = self.recipe
        optimizer = self._optimizer
        if recipe.warmup_epochs:
            return lr_scheduler.LambdaLR(optimizer, self._rate_factor_with_warmup)
        if recipe.schedule == "step":
            return lr_scheduler.StepLR(optimizer, self._steps_between_drops, 0.1)
        if recipe.schedule == "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=self.steps, cycle_momentum=False)

    def _rate_factor_with_warmup(self, step: int) -> float:
        """Return the fraction of the full learning rate at an optimiser step, for a schedule with a linear warm-up.

        A cosine schedule starts to decay where the warm-up ends. A step schedule divides the rate by 10 every
        `step_epochs` epochs, counting the warm-up too, as in timm.
        """
        warmup = min(math.ceil(self.recipe.warmup_epochs * self.steps_per_epoch), self.steps)
        if step < warmup:
            return (step + 1) / warmup
        if self.recipe.schedule == "step":
            return 0.1 ** (step // self._steps_between_drops)
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    @property
    def rate(self) -> float:
        """The learning rate of the next optimiser step, for the layer that learns fastest."""
        return max(group["lr"] for group in self._optimizer.param_groups)

    @property
    def state(self) -> OptimizerState:
        """The optimiser's tensors for each parameter, such as momentum, to be saved in a checkpoint."""
        return self._optimizer.state_dict()["state"]

    def resume(self, state: OptimizerState, steps_taken: int) -> None:
        """Load the optimiser's saved tensors, and advance the schedule by the optimiser steps already taken."""
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        with warnings.catch_warnings(action="ignore"):
            for _ in range(steps_taken):
                self._advance()

    def step(self) -> None:
        """Clip the gradients if the recipe says so, update the parameters, and advance the schedule."""
        if self.recipe.clip_grad:
            dispatch_clip_grad(self._parameters, self.recipe.clip_grad)
        self._optimizer.step()
        self._advance()

    def _advance(self) -> None:
        self.steps_taken += 1
        if self.steps_taken < self.steps:
            self._schedule.step()

"""One phase's optimiser, with its schedule, layer decay and clipping."""

import math
import warnings
from typing import Any

import torch
from timm.optim import param_groups_layer_decay
from timm.utils import dispatch_clip_grad
from torch import nn
from torch.optim import lr_scheduler

from tasks.core.errors import InputError
from tasks.training.recipe import Recipe

OptimizerState = dict[int, dict[str, torch.Tensor]]


def parameter_groups(model: nn.Module, rate: float, layer_decay: float) -> list[dict[str, Any]]:
    """Only the rates are timm's: weight decay is the same for all parameters, as it is without layer decay."""
    if layer_decay == 1:
        return [{"params": [parameter for parameter in model.parameters() if parameter.requires_grad], "lr": rate}]
    if not hasattr(model, "group_matcher"):
        raise InputError("layer_decay needs the model's group_matcher(), as timm's models have. Remove layer_decay.")
    groups = param_groups_layer_decay(model, layer_decay=layer_decay)
    return [{"params": group["params"], "lr": rate * group["lr_scale"]} for group in groups]


class Optimiser:
    def __init__(self, model: nn.Module, recipe: Recipe, masked: bool, steps_an_epoch: int) -> None:
        self.recipe, self.steps_an_epoch, self.taken = recipe, steps_an_epoch, 0
        self.steps = (recipe.epochs if masked else recipe.unmasked_epochs) * steps_an_epoch
        groups = parameter_groups(model, rate := recipe.rate(masked), recipe.layer_decay)
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._optimizer: torch.optim.Optimizer
        if recipe.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, rate, recipe.momentum, weight_decay=recipe.weight_decay)
        else:
            self._optimizer = torch.optim.AdamW(groups, rate, weight_decay=recipe.weight_decay, foreach=True)
        self._schedule = self._new_schedule()

    def _new_schedule(self) -> lr_scheduler.LRScheduler:
        recipe, optimizer = self.recipe, self._optimizer
        if recipe.warmup_epochs:
            return lr_scheduler.LambdaLR(optimizer, self._share_with_warmup)
        if recipe.schedule == "step":
            return lr_scheduler.StepLR(optimizer, recipe.step_epochs * self.steps_an_epoch, 0.1)
        if recipe.schedule == "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        peaks = [group["lr"] for group in optimizer.param_groups]
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=self.steps, cycle_momentum=False)

    def _share_with_warmup(self, step: int) -> float:
        """A cosine begins where the warm-up ends. Steps are counted from the phase's start, as in timm."""
        warmup = min(math.ceil(self.recipe.warmup_epochs * self.steps_an_epoch), self.steps)
        if step < warmup:
            return (step + 1) / warmup
        if self.recipe.schedule == "step":
            return 0.1 ** (step // (self.recipe.step_epochs * self.steps_an_epoch))
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    @property
    def rate(self) -> float:
        """Of the next step, for the layer that learns fastest."""
        return max(group["lr"] for group in self._optimizer.param_groups)

    @property
    def state(self) -> OptimizerState:
        return self._optimizer.state_dict()["state"]

    def resume(self, state: OptimizerState, taken: int) -> None:
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        with warnings.catch_warnings(action="ignore"):
            for _ in range(taken):
                self._advance()

    def step(self) -> None:
        if self.recipe.clip_grad:
            dispatch_clip_grad(self._parameters, self.recipe.clip_grad)
        self._optimizer.step()
        self._advance()

    def _advance(self) -> None:
        self.taken += 1
        if self.taken < self.steps:
            self._schedule.step()

"""Checks that a model is a function of one image. Only then does a certificate mean anything.

The model is run on a few probe images in several orders and batches, and every row is compared. That cannot prove
that rarer inputs behave, so the scorer's audit goes on comparing while views are scored.
"""

import random
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import half_precision, true_float32, upload
from tasks.core.errors import InputError
from tasks.core.memory import BatchSize
from tasks.core.rounding import allowed_error, spread_of
from tasks.models.modes import evaluating

ROUNDING = 1e-4  # of the logits' size; batches of other sizes round differently, by about a tenth of this
DRAWS = (
    "it draws random numbers in evaluation mode. Draw only if self.training, and give F.dropout training=self.training"
)
CHANGES = "it gives other logits each time that it sees an image. Turn off its randomness, or its state"
MIXES = "an image's logits depend on the other images of its batch. Take no statistics over the batch"


@dataclass(frozen=True)
class Purity:
    """What the probes found."""

    fault: str | None
    """Why the model is not a function of one image, with the remedy. None if it seems to be one."""
    spread: torch.Tensor | None = None
    """How far each class's logit moved between the probe images."""


def refusal(cause: str) -> InputError:
    """The error that a defence raises for a model with this fault."""
    return InputError(f"a certificate holds only for a model that is a function of one image, but {cause}.")


def differ(logits: torch.Tensor, expected: torch.Tensor, spread: torch.Tensor | None = None) -> bool:
    """Whether two computations of logits [V, classes] differ by more than rounding. A NaN equals only a NaN."""
    close = (logits - expected).abs() <= allowed_error(expected, ROUNDING, spread)
    return not bool((close | (logits == expected) | (logits.isnan() & expected.isnan())).all())


def _random_state(device: torch.device) -> list[object]:
    """The state of each global generator that a model is likely to draw from."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device.type).get_rng_state(device)]
    states: list[object] = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]
    return [*states, random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]]


def _generators_used(work: Callable[[], object], device: torch.device) -> set[int]:
    """Which of the global generators move while `work` runs."""
    before = _random_state(device)
    work()
    return {number for number, state in enumerate(_random_state(device)) if state != before[number]}


def _draws(call: Callable[[], object], used: set[int], device: torch.device) -> bool:
    """Whether the model is what moved these generators. Other threads move them also while the model stands idle."""
    for _ in range(3):
        if not used:
            break
        start = time.perf_counter()
        used = used & _generators_used(call, device)
        pause = max(2 * (time.perf_counter() - start), 0.02)
        used -= _generators_used(lambda: time.sleep(pause), device)  # noqa: B023  # it is called at once
    return bool(used)


def _state_of(value: object) -> Hashable:
    """The present value of a number, a tensor or a random generator. None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return tuple(np.asarray(part).tobytes() for part in value.get_state())
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        return repr(value.sum().item())
    return repr(value) if isinstance(value, int | float | np.number) else None


def _kept_state(model: nn.Module) -> dict[str, Hashable]:
    """What the model's modules hold, by dotted name.

    Tensors that are plain attributes are left out. They are usually the last call's activations, which round in
    another way each time on some devices.
    """
    state = {}
    for prefix, module in model.named_modules():
        plain = {name: value for name, value in vars(module).items() if not isinstance(value, torch.Tensor)}
        for name, value in (*plain.items(), *module._buffers.items(), *module._parameters.items()):
            state[f"{prefix}.{name}".removeprefix(".")] = _state_of(value)
    return state


def _batch_statistics(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            return (
                f"its batch norm layer '{name}' uses the statistics of the batch even in evaluation mode. "
                "Give it running statistics (track_running_stats=True), or use GroupNorm"
            )
    return None


class _Probes:
    """Three images with the logits that the model first gave them, and the ways of asking again."""

    def __init__(self, model: nn.Module, image: torch.Tensor) -> None:
        noise = upload(torch.randn(2, *image.shape[1:], generator=torch.Generator().manual_seed(0)), image.device)
        self.model, self.images = model, torch.cat([image, noise * (image.abs().max() + 1)])
        self.generators_used = _generators_used(self._ask_first, image.device)
        self.spread = spread_of(self.expected)

    def _ask_first(self) -> None:
        self.expected = self.logits(self.images)

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        own = images.clone(memory_format=torch.contiguous_format)  # the model may write to its input
        return self.model(own).float().reshape(len(images), -1).clone()

    def differs_in(self, order: list[int], stranger: torch.Tensor | None = None) -> bool:
        """Whether any probe gets other logits in a batch of this order, in which 3 stands for the `stranger`."""
        pool = self.images if stranger is None else torch.cat([self.images, stranger])
        device, rows = pool.device, np.flatnonzero(np.array(order) < 3)
        logits = self.logits(pool[upload(np.array(order), device)])[upload(rows, device)]
        return differ(logits, self.expected[upload(np.array(order)[rows], device)], self.spread)

    def differs_if_taken(self, order: list[int], stranger: torch.Tensor | None = None) -> bool:
        """As `differs_in`, for a batch that a sound model may refuse, such as one with a NaN."""
        with suppress(Exception):
            return self.differs_in(order, stranger)
        return False

    def lasting_state(self) -> str | None:
        """Why the model remembers earlier calls, if it does. A cache that the first call has filled is no state."""
        before = _kept_state(self.model)
        self.logits(-self.images[1:])
        if any(self.differs_in([0, 1, 2]) for _ in range(2)):
            return CHANGES
        changed = [name for name, state in _kept_state(self.model).items() if before.get(name, state) != state]
        if changed:
            return f"it keeps state: '{changed[0]}' changes from call to call. Update that only if self.training"
        return None

    def mixes_in_unusual_batches(self, batch_size: int) -> bool:
        """Tries each probe alone, neighbours far out of the usual range, and a batch as large as the scorer's."""
        if any(self.differs_if_taken(order) for order in ([0], [2], [1, 0], [1, 2, 2, 0, 1])):
            return True
        if any(self.differs_if_taken([3, 1, 0, 3], factor * self.images[2:].abs()) for factor in (1e3, -1e3)):
            return True
        shuffled = np.random.default_rng(0).permutation(batch_size) % 3
        return BatchSize(batch_size).attempt(lambda size: size > 5 and self.differs_in(shuffled[:size].tolist()))


def _fault(probes: _Probes, own_code: bool, batch_size: int) -> str | None:
    device = probes.images.device
    if _draws(lambda: probes.logits(probes.images), probes.generators_used, device):
        return DRAWS
    if own_code and (state := probes.lasting_state()):
        return state
    # A NaN survives any factor, however small, so it shows a leak that rounding would hide. It comes last, because
    # it would stay in a model that keeps state.
    mixes = probes.differs_if_taken([1]) or (own_code and probes.mixes_in_unusual_batches(batch_size))
    if mixes or probes.differs_if_taken([2, 3, 0], torch.full_like(probes.images[:1], torch.nan)):
        return CHANGES if probes.differs_in([0, 1, 2]) else MIXES
    return None


def examine(model: nn.Module, image: torch.Tensor, own_code: bool = True, batch_size: int = 16) -> Purity:
    """Probe the model around one image [1, C, H, W], which is on its device.

    Libraries' layers keep no state and treat all batch sizes alike, so a model without `own_code` needs fewer probes.
    """
    with evaluating(model), torch.no_grad(), true_float32(), half_precision(image.device, enabled=False):
        if fault := _batch_statistics(model):
            return Purity(fault)
        probes = _Probes(model, image)
        return Purity(_fault(probes, own_code, batch_size), probes.spread)

"""Checks that a model's logits depend only on the one image, as a certificate requires.

Randomness, state that is kept between calls and statistics of the batch all break that rule. The model is run on a few
probe images in several orders and batches, and every row is compared. That cannot prove that rarer inputs behave, so
the scorer's audit goes on comparing while views are scored.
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

ROUNDING = 1e-4  # relative to the logits' size; another batch size changes their rounding by about a tenth of this
# The faults that are reported, each with its remedy. They complete the sentence in `refusal`.
DRAWS = (
    "it draws random numbers in evaluation mode. Draw only if self.training, and give F.dropout training=self.training"
)
CHANGES = "it gives other logits each time that it sees an image. Turn off its randomness, or its state"
MIXES = "an image's logits depend on the other images of its batch. Take no statistics over the batch"


@dataclass(frozen=True)
class Purity:
    """The result of checking that a model's logits for an image depend on nothing but that image."""

    fault: str | None
    """Why the model is not a function of one image, with the remedy. None if it seems to be one."""
    spread: torch.Tensor | None = None
    """How far each class's logit moved between the probe images."""


def refusal(cause: str) -> InputError:
    """Build the error for a model that cannot be certified, since an image's logits depend on more than that image."""
    return InputError(f"a certificate holds only for a model that is a function of one image, but {cause}.")


def differ(logits: torch.Tensor, expected: torch.Tensor, spread: torch.Tensor | None = None) -> bool:
    """Return whether two computations of logits [V, classes] differ by more than rounding. A NaN equals only a NaN."""
    close = (logits - expected).abs() <= allowed_error(expected, ROUNDING, spread)
    return not bool((close | (logits == expected) | (logits.isnan() & expected.isnan())).all())


def _random_state(device: torch.device) -> list[object]:
    """Return the state of each global random generator (PyTorch's, Python's and NumPy's) that a model might use."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device.type).get_rng_state(device)]
    states: list[object] = [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]
    return [*states, random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]]


def generators_used(work: Callable[[], object], device: torch.device) -> set[int]:
    """Run `work`, and return the indices of the global random generators whose state changed meanwhile."""
    before = _random_state(device)
    work()
    return {number for number, state in enumerate(_random_state(device)) if state != before[number]}


def _model_draws_randomly(call: Callable[[], object], used: set[int], device: torch.device) -> bool:
    """Return whether the model, and not another thread, is what draws from some global random generators.

    `call` runs the model, and `used` holds the indices of the generators that advanced during an earlier run. The model
    is run again, and then this thread sleeps. A generator that also advances during the sleep is not counted.
    """
    for _ in range(3):
        if not used:
            break
        start = time.perf_counter()
        used = used & generators_used(call, device)
        pause = max(2 * (time.perf_counter() - start), 0.02)
        used -= generators_used(lambda: time.sleep(pause), device)  # noqa: B023  # it is called at once
    return bool(used)


def _state_of(value: object) -> Hashable:
    """Return a comparable snapshot of a number, a tensor or a random generator, and None for anything else."""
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


def _module_state(model: nn.Module) -> dict[str, Hashable]:
    """Return a snapshot of the attributes, buffers and parameters of all a model's modules, by dotted name.

    Tensors that are plain attributes are left out. They are usually the last call's activations, which round
    differently each time on some devices.
    """
    state = {}
    for prefix, module in model.named_modules():
        plain = {name: value for name, value in vars(module).items() if not isinstance(value, torch.Tensor)}
        for name, value in (*plain.items(), *module._buffers.items(), *module._parameters.items()):
            state[f"{prefix}.{name}".removeprefix(".")] = _state_of(value)
    return state


def _batch_norm_fault(model: nn.Module) -> str | None:
    """Return a message if a batch norm layer uses the batch's statistics even in evaluation mode, else None."""
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            return (
                f"its batch norm layer '{name}' uses the statistics of the batch even in evaluation mode. "
                "Give it running statistics (track_running_stats=True), or use GroupNorm"
            )
    return None


class _Probes:
    """Three test images and a model's first logits for them, against which later calls of the model are compared."""

    def __init__(self, model: nn.Module, image: torch.Tensor) -> None:
        noise = upload(torch.randn(2, *image.shape[1:], generator=torch.Generator().manual_seed(0)), image.device)
        self.model = model
        self.images = torch.cat([image, noise * (image.abs().max() + 1)])
        self.generators_used = generators_used(self._record_expected, image.device)
        self.spread = spread_of(self.expected)

    def _record_expected(self) -> None:
        self.expected = self.logits(self.images)

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        own = images.clone(memory_format=torch.contiguous_format)  # the model may write to its input
        return self.model(own).float().reshape(len(images), -1).clone()

    def differs_in(self, order: list[int], extra_image: torch.Tensor | None = None) -> bool:
        """Run the model on a rearranged batch of the test images, and return whether any of their logits changed.

        `order` lists the batch's images: 0 to 2 are the test images, and 3 is `extra_image`, whose own logits are not
        compared.
        """
        pool = self.images if extra_image is None else torch.cat([self.images, extra_image])
        indices = np.array(order)
        rows = np.flatnonzero(indices < 3)
        logits = self.logits(pool[upload(indices, pool.device)])[upload(rows, pool.device)]
        return differ(logits, self.expected[upload(indices[rows], pool.device)], self.spread)

    def differs_if_accepted(self, order: list[int], extra_image: torch.Tensor | None = None) -> bool:
        """Return whether the test images' logits change in a batch, as `differs_in` does, but False on any error.

        An error is no fault, because a sound model may refuse an unusual batch, such as one with a NaN.
        """
        with suppress(Exception):
            return self.differs_in(order, extra_image)
        return False

    def state_fault(self) -> str | None:
        """Return a message if the model keeps state from one call to the next, else None.

        A cache that the first call has filled does not count as state.
        """
        before = _module_state(self.model)
        self.logits(-self.images[1:])
        if any(self.differs_in([0, 1, 2]) for _ in range(2)):
            return CHANGES
        changed = [name for name, state in _module_state(self.model).items() if before.get(name, state) != state]
        if changed:
            return f"it keeps state: '{changed[0]}' changes from call to call. Update that only if self.training"
        return None

    def mixes_in_unusual_batches(self, batch_size: int) -> bool:
        """Return whether an image's logits change with its batch: alone, beside extreme images, or in a large batch."""
        if any(self.differs_if_accepted(order) for order in ([0], [2], [1, 0], [1, 2, 2, 0, 1])):
            return True
        if any(self.differs_if_accepted([3, 1, 0, 3], factor * self.images[2:].abs()) for factor in (1e3, -1e3)):
            return True
        shuffled = np.random.default_rng(0).permutation(batch_size) % 3
        return BatchSize(batch_size).attempt(lambda size: size > 5 and self.differs_in(shuffled[:size].tolist()))


def _find_fault(probes: _Probes, own_code: bool, batch_size: int) -> str | None:
    """Test a model for randomness, kept state and mixing within a batch, and describe the first fault found."""
    device = probes.images.device
    if _model_draws_randomly(lambda: probes.logits(probes.images), probes.generators_used, device):
        return DRAWS
    if own_code:
        state_fault = probes.state_fault()
        if state_fault:
            return state_fault
    mixes = probes.differs_if_accepted([1]) or (own_code and probes.mixes_in_unusual_batches(batch_size))
    # A NaN survives any factor, however small, so it shows a leak that rounding would hide. It comes last, because
    # it would stay in a model that keeps state.
    if mixes or probes.differs_if_accepted([2, 3, 0], torch.full_like(probes.images[:1], torch.nan)):
        return CHANGES if probes.differs_in([0, 1, 2]) else MIXES
    return None


def examine(model: nn.Module, image: torch.Tensor, own_code: bool = True, batch_size: int = 16) -> Purity:
    """Test that a model's logits for an image depend on nothing else, such as randomness or the rest of the batch.

    Returns a `Purity` with the first fault found, if any. `image` [1, C, H, W] is a sample input on the model's device.
    `own_code` says that the model contains the user's own layers. Libraries' layers keep no state and treat all batch
    sizes alike, so a model made only of those gets fewer tests.
    """
    with evaluating(model), torch.no_grad(), true_float32(), half_precision(image.device, enabled=False):
        fault = _batch_norm_fault(model)
        if fault:
            return Purity(fault)
        probes = _Probes(model, image)
        return Purity(_find_fault(probes, own_code, batch_size), probes.spread)

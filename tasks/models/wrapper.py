"""`Wrapper`, the base of modules that change how a model is called and leave its layers as they are."""

from collections.abc import Iterator
from typing import Any, Self

from torch import nn


class Wrapper(nn.Module):
    """A module that takes over a model's layers under their own names. A subclass supplies `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = model.training
        self._wrapped = (model,)  # a tuple, so that it does not become a layer
        for shared in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[shared] = getattr(model, shared)

    @property
    def wrapped(self) -> Any:
        """The original model."""
        return self._wrapped[0]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """Yield (name, module) for this wrapper, for the wrapped model itself and for each of its layers.

        The wrapped model is included so that code that searches all modules for hooks or state finds that model's too.
        """
        yield prefix, self
        yield from self.wrapped.named_modules(memo, prefix, remove_duplicate)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.wrapped.train(mode)
        return self

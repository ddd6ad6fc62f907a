"""Reads the weights that an `Origin` names, with any adapter, and fits them to a model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from torch import nn

from tasks.core.hashing import digest_of
from tasks.models import checkpoints, lora
from tasks.models.backends.base import Backend
from tasks.models.checkpoints import Checkpoint, State
from tasks.models.state_dicts import MatchedWeights, match_weights
from tasks.models.weights import Origin


@dataclass(frozen=True)
class WeightFiles:
    """A model's weights as they were read from this machine's disk."""

    origin: Origin
    """Where they came from, fixed to the revision that was read."""
    path: Path
    digest: str
    checkpoint: Checkpoint
    adapter: lora.Adapter | None = None

    @classmethod
    def read(cls, origin: Origin, download: bool) -> Self:
        """Read the weights, or raise `MissingInput` if they are not here and cannot be downloaded."""
        path = origin.weights_file(download)
        checkpoint = checkpoints.read_checkpoint(path, origin.use_ema, origin.any_ema_key)
        digest = checkpoints.digest(path)
        pinned = origin.pinned(path, digest)
        if origin.adapter is None:
            return cls(pinned, path, digest, checkpoint)
        own = cls.read(origin.adapter, download)
        config = own.origin.config(lora.CONFIG_FILE, download)
        adapter = lora.Adapter(config, own.checkpoint.tensors, str(origin.adapter))
        both = digest_of([digest, own.digest, adapter.identity()])
        return cls(replace(pinned, adapter=own.origin), path, both, checkpoint, adapter)

    def tensors(self, backend: Backend, model: nn.Module) -> State:
        """Return the checkpoint's tensors under its own names, with any adapter merged in."""
        if self.adapter is None:
            return self.checkpoint.tensors
        base = backend.base_for_adapter(self.checkpoint.tensors, model, str(self.origin))
        return self.adapter.merged_into(base, partial(backend.standard_name, model=model))

    def matched_to(self, backend: Backend, model: nn.Module) -> MatchedWeights:
        """Find the model's tensors among the weights, and rename them as the model expects."""
        convert = partial(backend.convert, model=model, where=str(self.origin))
        return match_weights(self.tensors(backend, model), model, convert, str(self.origin), self.origin.use_ema)

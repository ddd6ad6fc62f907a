"""The state that a training needs in order to resume, and its conversion to and from a safetensors checkpoint."""

import json
from dataclasses import dataclass, field

import numpy as np
import safetensors.torch
import torch
from torch import nn

from tasks.core.values import Curve, Validation

SUMS = ("images", "loss", "hits", "passes", "seconds")
STEPS_PER_POINT = 200  # the most optimiser steps between two points of the training curve


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def weights_bytes(model: nn.Module) -> bytes:
    """Return a model's weights as the bytes of a safetensors file, which timm can load without masksweep."""
    return safetensors.torch.save({key: _host_copy(value) for key, value in model.state_dict().items()})


@dataclass
class TrainingState:
    """Everything apart from the model's weights that an interrupted training needs in order to resume exactly."""

    memory: np.ndarray
    """What the strategy remembers about each training image, [images, memory_size]."""
    step: int = 0
    """The number of batches done, over all phases. The data order, schedule and random draws all follow from it."""
    picks: np.ndarray | None = None
    """With `search: frozen`, the boxes [images, views, masks, 4] that were chosen for each training image."""
    sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SUMS, 0.0))
    """Totals since the curve's last point."""
    curve: Curve = field(default_factory=list)
    optimizer: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    average: dict[str, torch.Tensor] = field(default_factory=dict)
    """With `ema`, the averaged weights."""

    def record(
        self,
        phase: str,
        added: dict[str, float],
        steps_per_epoch: int,
        rate: float | None,
        validation: Validation,
        is_last: bool,
    ) -> None:
        """Add one batch's totals to the running sums and, when a point of the training curve is due, append it.

        A point is due every `STEPS_PER_POINT` batches, at the end of each epoch, and after the last batch. `rate` is
        the learning rate, or None in a phase that only searches for masks.
        """
        sums = self.sums = {key: self.sums[key] + added[key] for key in SUMS}
        step_in_epoch = self.step % steps_per_epoch
        if step_in_epoch % STEPS_PER_POINT != 0 and not is_last:
            return
        images = max(sums["images"], 1)
        learns = rate is not None
        self.curve.append(
            {
                "step": self.step,
                "epoch": self.step / steps_per_epoch,
                "phase": phase,
                "images": int(sums["images"]),
                "seconds": sums["seconds"],
                "loss": sums["loss"] / images if learns else None,
                "accuracy": sums["hits"] / images if learns else None,
                "search_passes": sums["passes"] / images,
                "images_per_second": sums["images"] / sums["seconds"],
                "lr": rate,
                **validation,
            }
        )
        self.sums = dict.fromkeys(SUMS, 0.0)

    def snapshot(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """Copy this state and the model's weights into CPU tensors, which form a checkpoint when saved as safetensors.

        Further training does not change the copies, so they can be written in the background.
        """
        tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
        tensors |= {f"average/{key}": value for key, value in self.average.items()}
        for index, slots in self.optimizer.items():
            tensors |= {f"optimizer/{index}/{key}": value for key, value in slots.items() if value is not None}
        tensors["memory"] = torch.from_numpy(self.memory)
        if self.picks is not None:
            tensors["picks"] = torch.from_numpy(self.picks)
        position = json.dumps({"step": self.step, "sums": self.sums, "curve": self.curve}).encode()
        tensors["position"] = torch.frombuffer(bytearray(position), dtype=torch.uint8)
        return {key: _host_copy(value) for key, value in tensors.items()}

    @classmethod
    def from_bytes(cls, data: bytes, model: nn.Module) -> "TrainingState":
        """Restore the training state from a checkpoint's bytes, and load the checkpoint's weights into `model`."""
        tensors = safetensors.torch.load(data)
        model.load_state_dict({k.removeprefix("model/"): v for k, v in tensors.items() if k.startswith("model/")})
        state = cls(tensors["memory"].numpy().copy(), **json.loads(tensors["position"].numpy().tobytes()))
        state.picks = tensors["picks"].numpy().copy() if "picks" in tensors else None
        for key, value in tensors.items():
            if key.startswith("optimizer/"):
                _, index, slot = key.split("/")
                state.optimizer.setdefault(int(index), {})[slot] = value.clone()
            elif key.startswith("average/"):
                state.average[key.removeprefix("average/")] = value
        return state

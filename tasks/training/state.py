"""All that a training needs in order to go on, as safetensors bytes."""

import json
from dataclasses import dataclass, field

import numpy as np
import safetensors.torch
import torch
from torch import nn

from tasks.core.values import Curve, Validation

SUMS = ("images", "loss", "hits", "passes", "seconds")
STEPS_A_POINT = 200


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def weights_bytes(model: nn.Module) -> bytes:
    """The model's weights as a safetensors file that plain timm loads."""
    return safetensors.torch.save({key: _plain_copy(value) for key, value in model.state_dict().items()})


@dataclass
class TrainingState:
    memory: np.ndarray
    """The strategy's memory [images, memory_size]."""
    step: int = 0
    """Batches done, over all phases. The data order, the schedule and every random draw follow from it."""
    picks: np.ndarray | None = None
    """A frozen search's boxes [images, views, masks, 4]."""
    sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(SUMS, 0.0))
    """Totals since the curve's last point."""
    curve: Curve = field(default_factory=list)
    optimizer: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    average: dict[str, torch.Tensor] = field(default_factory=dict)
    """With `ema`, the averaged weights."""

    def record(
        self, phase: str, added: dict[str, float], steps_an_epoch: int, rate: float | None, validation: Validation
    ) -> None:
        """Add a step's `SUMS`. The curve gets a point now and then, and after each epoch. A search has no `rate`."""
        sums = self.sums = {key: self.sums[key] + added[key] for key in SUMS}
        if self.step % steps_an_epoch % STEPS_A_POINT == 0:
            images, learns = max(sums["images"], 1), rate is not None
            self.curve.append(
                {
                    "step": self.step,
                    "epoch": self.step / steps_an_epoch,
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
        """Copies on the host, which later steps leave alone. Saved as safetensors, they are a checkpoint."""
        tensors = {f"model/{key}": value for key, value in model.state_dict().items()}
        tensors |= {f"average/{key}": value for key, value in self.average.items()}
        for index, slots in self.optimizer.items():
            tensors |= {f"optimizer/{index}/{key}": value for key, value in slots.items() if value is not None}
        tensors["memory"] = torch.from_numpy(self.memory)
        if self.picks is not None:
            tensors["picks"] = torch.from_numpy(self.picks)
        position = json.dumps({"step": self.step, "sums": self.sums, "curve": self.curve}).encode()
        tensors["position"] = torch.frombuffer(bytearray(position), dtype=torch.uint8)
        return {key: _plain_copy(value) for key, value in tensors.items()}

    @classmethod
    def from_bytes(cls, data: bytes, model: nn.Module) -> "TrainingState":
        """Also puts the saved weights into `model`."""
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

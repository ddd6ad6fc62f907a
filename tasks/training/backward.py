"""One batch's forward and backward passes on one replica: whole if it fits in memory, else in micro-batches."""

import logging
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import device_name, half_precision, has_bfloat16, true_float32, upload
from tasks.core.errors import InputError, one_line
from tasks.core.memory import BatchSize, is_out_of_memory, share_of_host
from tasks.models.modes import evaluating
from tasks.scoring.scorer import ViewScorer
from tasks.training.gradients import Gradients
from tasks.training.team import BUCKET_VALUES, Team, TeamBatchNorm

log = logging.getLogger(__name__)


def placed_for_training(model: nn.Module, device: torch.device, channels_last: bool = True) -> nn.Module:
    """The model on its device. On MPS, channels-last makes batch norm's gradients wrong (pytorch 175189)."""
    model = model.to(device)
    if channels_last and device.type != "mps":
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


class Backward:
    """Leaves the gradients of the team's summed loss in `gradients`. `share` is the most images of one call."""

    def __init__(
        self,
        scorer: ViewScorer,
        share: int,
        team: Team,
        mixed: bool,
        bucket_values: int = BUCKET_VALUES,
        smoothing: float = 0.0,
    ) -> None:
        self.scorer, self.team, self.smoothing = scorer, team, smoothing
        self.model = model = scorer.model
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.gradients = Gradients(self.parameters, team, bucket_values)
        self.micro_batch = BatchSize(share)
        self.half = mixed and has_bfloat16(self.device)
        if mixed and not self.half:
            log.warning("%s has no native bfloat16, so it takes gradients in float32.", device_name(self.device))
        self._norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        self._fitted_views = 0

    def __call__(self, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray, seed: int) -> torch.Tensor:
        """This replica's loss and hits [2], summed over images [N, C, H, W] with boxes [N, views, masks, 4]."""
        before = self.micro_batch.size
        whole = any(norm.training or norm.running_mean is None for norm in self._norms)
        if not whole and self.device.type != "cuda" and len(images) and boxes.shape[1] > self._fitted_views:
            self._fit_to_host(images[:1], boxes.shape[1])

        def in_parts(size: int) -> torch.Tensor:
            torch.manual_seed(seed)
            self.gradients.restart()
            parts = np.split(np.arange(len(images)), range(size, len(images), size))
            return torch.stack([self._add(images, labels, boxes, part, part is parts[-1]) for part in parts]).sum(0)

        try:
            totals = in_parts(before) if whole else self.micro_batch.attempt(in_parts)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise self._does_not_fit(len(images) if whole else 1, whole, error) from error
        if self.micro_batch.size < before:
            log.warning(
                "a batch does not fit in memory, so it is trained in micro-batches of %d.", self.micro_batch.size
            )
        self.gradients.finish()
        return totals

    def _add(
        self, images: torch.Tensor, labels: np.ndarray, boxes: np.ndarray, part: np.ndarray, last: bool
    ) -> torch.Tensor:
        real, per_image = len(part) > 0, boxes.shape[1]
        if real:
            image, own = part.repeat(per_image), np.concatenate(boxes[part])
        else:  # a replica without images still takes part in the collectives
            images, labels = torch.zeros(1, *images.shape[1:], device=self.device), np.zeros(1, np.int64)
            image, own = np.zeros(1, int), np.zeros((1, 0, 4), int)
        targets = upload(labels[image], self.device)
        with true_float32():
            norm = TeamBatchNorm(self.team, real) if any(norm.training for norm in self._norms) else nullcontext()
            with half_precision(self.device, self.half, gradients=True), norm:
                logits = self.scorer.with_gradients(images, image, own)
            loss = F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=self.smoothing)
            loss = loss * (real / per_image)
            totals = torch.stack([loss.detach(), (logits.argmax(1) == targets).sum() * (real / per_image)])
            self.gradients.add(loss, last)
        return totals

    def _fit_to_host(self, image: torch.Tensor, views: int) -> None:
        """A machine that runs short swaps or kills instead of raising an error, so the size is worked out ahead."""
        a_view = self._saved_bytes(image.repeat(2, 1, 1, 1)) - self._saved_bytes(image.clone())
        fitting = share_of_host(self.device) // 2 // max(a_view * views, 1)
        while self.micro_batch.size > max(fitting, 1):
            self.micro_batch.size //= 2
        self._fitted_views = views

    def _saved_bytes(self, views: torch.Tensor) -> int:
        """What a forward pass keeps for the backward pass. In evaluation mode, so that the model stays as it is."""
        storages: dict[int, torch.UntypedStorage] = {}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with evaluating(self.model), saving, half_precision(self.device, self.half, gradients=True):
            self.model(views.contiguous())
        return sum(storage.nbytes() for storage in storages.values())

    def _does_not_fit(self, count: int, whole: bool, error: RuntimeError) -> InputError:
        remedies = ["a smaller image_size", "more of a GPU (resources.gpus_per_replica)"]
        if not self.half and has_bfloat16(self.device):
            remedies.insert(0, "train.precision=mixed")
        cause = "even one image at a time"
        if whole:
            remedies[:0] = ["more resources.replicas", "train.batch_norm=frozen", "a lower train.batch_size"]
            cause = f"on {count} images, which cannot be split because batch norm takes its statistics from all of them"
        return InputError(
            f"training ran out of memory on {device_name(self.device)}, {cause}. Use one of: {'; '.join(remedies)}. "
            f"PyTorch said: {one_line(error)[:300]}"
        )

"""Runs one batch's forward and backward passes on one replica: whole if it fits in memory, else in micro-batches."""

import logging
from contextlib import nullcontext

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tasks.core.devices import device_name, half_precision, has_bfloat16, true_float32, upload
from tasks.core.errors import InputError, one_line
from tasks.core.memory import BatchSize, host_memory_share, is_out_of_memory
from tasks.models.modes import evaluating
from tasks.scoring.scorer import ViewScorer
from tasks.training.gradients import Gradients
from tasks.training.losses import Objective
from tasks.training.team import BUCKET_VALUES, Team
from tasks.training.team_batch_norm import TeamBatchNorm

log = logging.getLogger(__name__)
CROSS_ENTROPY = Objective()


def place_for_training(model: nn.Module, device: torch.device, channels_last: bool = True) -> nn.Module:
    """Move a model to its device and, if `channels_last` is set, into that faster memory format. Return the model.

    Channels-last is skipped on Apple's MPS, where it makes batch norm's gradients wrong.
    """
    model = model.to(device)
    if channels_last and device.type != "mps":
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


class Backward:
    """Computes the gradients of a batch's loss, summed over all the replicas that train the model together.

    Each call leaves them in `gradients`, and in every parameter's `.grad`. A batch that does not fit in memory is split
    into micro-batches, unless batch norm needs the statistics of all of it.
    """

    def __init__(
        self, scorer: ViewScorer, max_images: int, team: Team, mixed: bool, bucket_values: int = BUCKET_VALUES
    ) -> None:
        """Allocate the gradient buffer for `scorer.model`. Each call on this replica takes at most `max_images` images.

        `mixed` asks for bfloat16. Gradients are sent to the other replicas in buckets of about `bucket_values` numbers.
        """
        self.scorer = scorer
        self.team = team
        self.model = scorer.model
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.gradients = Gradients(self.parameters, team, bucket_values)
        self.micro_batch = BatchSize(max_images)
        self.half = mixed and has_bfloat16(self.device)
        if mixed and not self.half:
            log.warning("%s has no native bfloat16, so it takes gradients in float32.", device_name(self.device))
        self._batch_norms = [module for module in self.model.modules() if isinstance(module, _BatchNorm)]
        self._views_measured = 0

    def __call__(
        self,
        images: torch.Tensor,
        labels: np.ndarray,
        boxes: np.ndarray,
        seed: int,
        objective: Objective = CROSS_ENTROPY,
    ) -> torch.Tensor:
        """Compute the gradients for images [N, C, H, W] under masks given as boxes [N, views, masks, 4].

        If each view has an image of its own, the images are [N, views, C, H, W].

        Returns this replica's loss and number of correct predictions as a tensor [2]. Both are averaged over an image's
        masked copies (its views) and summed over the images. `seed` seeds the model's own random draws, such as
        dropout.
        """
        size_before = self.micro_batch.size
        views = boxes.shape[1]
        first_image = images[:1] if images.ndim == 4 else images[:1, 0]
        needs_whole_batch = any(norm.training or norm.running_mean is None for norm in self._batch_norms)
        if not needs_whole_batch and self.device.type != "cuda" and len(images) and views > self._views_measured:
            self._limit_micro_batch_to_host_memory(first_image, views)

        def in_micro_batches(size: int) -> torch.Tensor:
            torch.manual_seed(seed)
            self.gradients.restart()
            parts = np.split(np.arange(len(images)), range(size, len(images), size))
            totals = [self._accumulate(images, labels, boxes, part, objective, part is parts[-1]) for part in parts]
            return torch.stack(totals).sum(0)

        try:
            totals = in_micro_batches(size_before) if needs_whole_batch else self.micro_batch.attempt(in_micro_batches)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise self._out_of_memory_error(len(images), needs_whole_batch, error) from error
        if self.micro_batch.size < size_before:
            log.warning(
                "a batch does not fit in memory, so it is trained in micro-batches of %d.", self.micro_batch.size
            )
        self.gradients.finish()
        return totals

    def _accumulate(
        self,
        images: torch.Tensor,
        labels: np.ndarray,
        boxes: np.ndarray,
        part: np.ndarray,
        objective: Objective,
        last: bool,
    ) -> torch.Tensor:
        """Add the gradients of the images at the indices `part`, and return their loss and how many are correct."""
        has_images = len(part) > 0
        views_per_image = boxes.shape[1]
        if has_images:
            image_of_view = part.repeat(views_per_image)
            view_boxes = np.concatenate(boxes[part])
            labels = labels[part]
        else:  # the other replicas wait for this one in their sums, so it runs a dummy image with a weight of 0
            images = torch.zeros(1, *images.shape[-3:], device=self.device)
            labels = np.zeros(1, np.int64)
            image_of_view = np.zeros(1, int)
            view_boxes = np.zeros((1, 0, 4), int)
            objective = CROSS_ENTROPY
        weight = float(has_images)
        targets = upload(labels, self.device)
        if images.ndim == 5:
            image_of_view = image_of_view * views_per_image + np.tile(np.arange(views_per_image), len(part))
            images = images.flatten(0, 1)
        with true_float32():
            trains_batch_norm = any(norm.training for norm in self._batch_norms)
            team_norm = TeamBatchNorm(self.team, has_images) if trains_batch_norm else nullcontext()
            with half_precision(self.device, self.half, gradients=True), team_norm:
                logits = self.scorer.with_gradients(images, image_of_view, view_boxes)
            logits = logits.float().unflatten(0, (len(labels), -1))
            loss = objective.per_image(logits, targets).sum() * weight
            masked = logits[:, : logits.shape[1] - objective.unmasked_views]
            hits = (masked.argmax(2) == targets[:, None]).float().mean(1).sum() * weight
            totals = torch.stack([loss.detach(), hits])
            self.gradients.add(loss, last)
        return totals

    def _limit_micro_batch_to_host_memory(self, image: torch.Tensor, views: int) -> None:
        """Halve the micro-batch size until its activations fit in this replica's share of the machine's memory.

        A machine that runs short swaps or kills the process instead of raising an error, so the size must be worked out
        in advance.
        """
        bytes_per_view = self._activation_bytes(image.repeat(2, 1, 1, 1)) - self._activation_bytes(image.clone())
        most_images = host_memory_share(self.device) // 2 // max(bytes_per_view * views, 1)
        while self.micro_batch.size > max(most_images, 1):
            self.micro_batch.size //= 2
        self._views_measured = views

    def _activation_bytes(self, views: torch.Tensor) -> int:
        """Return how many bytes a forward pass on these images keeps for the backward pass.

        The model runs in evaluation mode, so that its running statistics do not change.
        """
        storages: dict[int, torch.UntypedStorage] = {}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
        with evaluating(self.model), saving, half_precision(self.device, self.half, gradients=True):
            self.model(views.contiguous())
        return sum(storage.nbytes() for storage in storages.values())

    def _out_of_memory_error(self, count: int, needs_whole_batch: bool, error: RuntimeError) -> InputError:
        remedies = ["a smaller image_size", "more of a GPU (resources.gpus_per_replica)"]
        if not self.half and has_bfloat16(self.device):
            remedies.insert(0, "train.precision=mixed")
        cause = "even one image at a time"
        if needs_whole_batch:
            remedies[:0] = ["more resources.replicas", "train.batch_norm=frozen", "a lower train.batch_size"]
            cause = f"on {count} images, which cannot be split because batch norm takes its statistics from all of them"
        return InputError(
            f"training ran out of memory on {device_name(self.device)}, {cause}. Use one of: {'; '.join(remedies)}. "
            f"PyTorch said: {one_line(error)[:300]}"
        )

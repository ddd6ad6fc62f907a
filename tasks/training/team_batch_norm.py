"""Batch norm with the statistics of the whole batch, when that batch is split over several replicas of a model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tasks.training.team import Team


def _moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and the variance of each channel of a batch [N, C, ...].

    CUDA uses PyTorch's batch norm kernel, and other devices use plain tensor operations. MPS has no such kernel, and
    the CPU's is off by some 6e-4 on channels-last feature maps with large masked areas.
    """
    if x.is_cuda:
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    other_axes = (0, *range(2, x.ndim))
    mean = x.mean(other_axes, keepdim=True)
    return mean.flatten(), (x - mean).square_().mean(other_axes)


class _Normalise(torch.autograd.Function):
    """Batch norm with a given mean and variance, which were computed over the images of all the model's replicas.

    The backward pass sums over the replicas too, so that gradients flow through those statistics. `extra` is (eps, the
    number of values per channel over all replicas, the `Team` that sums across them, whether this replica has images).
    """

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, extra: Any) -> torch.Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.extra = extra
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, extra[0], False)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, weight, mean, variance = ctx.saved_tensors
        eps, count, team, real = ctx.extra
        inverse_std = torch.rsqrt(variance + eps)
        direct, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, mean, inverse_std, False, eps, [True, True, True]
        )
        # The mean and variance depend on every replica's images, so their share of the gradient is the team's.
        by_weight, by_bias = team.sum(torch.stack([grad_weight, grad_bias])) / count * (weight * inverse_std * real)
        shape = (1, -1) + (1,) * (x.ndim - 2)
        slope = by_weight * inverse_std
        direct.addcmul_(x, slope.view(shape), value=-1).add_((slope * mean - by_bias).view(shape))
        return direct, grad_weight, grad_bias, None, None, None


class TeamBatchNorm(TorchFunctionMode):
    """A context in which every batch norm layer uses the statistics of the whole batch, across all the replicas.

    Unlike PyTorch's SyncBatchNorm, it also runs on CPUs and replaces no layers. A replica that has no images must still
    run a dummy image, with `real=False` so that it adds nothing to the statistics.
    """

    def __init__(self, team: Team, real: bool) -> None:
        super().__init__()
        self.team = team
        self.real = real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        local_count = x.numel() // x.shape[1]
        standardises_weights = running_mean is None and weight is None and not momentum  # as timm's StdConv2d does
        pytorch_suffices = self.team.size == 1 and local_count > 1 and not x.is_cpu
        if not training or standardises_weights or pytorch_suffices:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        with torch.no_grad():
            mean, variance = _moments(x.float())
            mean = mean.to(torch.float32 if x.is_mps else torch.float64)
            sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (local_count * self.real)
            count, total, squares = self.team.sum(sums)
            count = count.clamp(min=1)
            mean = (total / count).float()
            variance = (squares / count - (total / count) ** 2).clamp(min=0).float()
            count = count.float()
            if running_mean is not None and running_var is not None:
                step = momentum * (count > 1)  # one value has no variance to learn from
                running_mean.lerp_(mean, step)
                running_var.lerp_(variance * count / (count - 1).clamp(min=1), step)
        weight = torch.ones_like(mean) if weight is None else weight
        bias = torch.zeros_like(mean) if bias is None else bias
        return _Normalise.apply(x, weight, bias, mean, variance, (eps, count, self.team, self.real))

"""The replicas that share a training, and batch norm over their whole batch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tasks.core.errors import TeamBroken, one_line

# Replicas wait in a collective while one of them downloads a data set. NCCL's own limit is ten minutes.
PATIENCE = timedelta(hours=6)
BUCKET_VALUES = 25 << 18  # gradients travel in buckets of 25 MB


@contextmanager
def collective() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise TeamBroken(one_line(error)) from error


@dataclass(frozen=True)
class Team:
    """This replica's place in torch.distributed's default group. The default is a team of one."""

    rank: int = 0
    size: int = 1
    through_host: bool = False
    """Replicas that share a GPU cannot use NCCL, so their tensors go by way of the CPU."""

    @classmethod
    def form(cls, meeting: dist.Store, rank: int, size: int, device: torch.device, own_gpus: bool) -> "Team":
        """Connect to the others now, so that a network that does not work shows before any work is done."""
        nccl = device.type == "cuda" and own_gpus
        options: dict[str, Any] = {"backend": "nccl", "device_id": device} if nccl else {"backend": "gloo"}
        team = cls(rank, size, through_host=device.type != "cpu" and not nccl)
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # or it takes its buffers later, when the card may be full
        with collective():
            dist.init_process_group(store=meeting, rank=rank, world_size=size, timeout=PATIENCE, **options)
            for values in (1, BUCKET_VALUES) if nccl else (1,):  # large sums go by another route than small ones
                if not (team.sum(torch.ones(values, device=device)) == size).all():
                    raise TeamBroken(f"a sum of ones over {size} replicas came out wrong")
        return team

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Begin to add the tensor up over the team, in place. The sum is there once the result has been called."""
        if self.size == 1:
            return lambda: None
        carried = tensor.cpu() if self.through_host else tensor
        with collective():
            work = dist.all_reduce(carried, async_op=True)

        def wait() -> None:
            with collective():
                work.wait()
            if carried is not tensor:
                tensor.copy_(carried)

        return wait

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add the tensor up over the team, in place."""
        self.start_sum(tensor)()
        return tensor


def _moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance.

    PyTorch's CPU kernel for channels-last maps keeps one running float32 sum, which drifts by some 6e-4 over the
    flat areas that masks leave, and by another amount for each way of splitting the batch. MPS has no such kernel.
    """
    if x.is_cuda:
        return torch.batch_norm_update_stats(x, None, None, 0.0)
    others = (0, *range(2, x.ndim))
    mean = x.mean(others, keepdim=True)
    return mean.flatten(), (x - mean).square_().mean(others)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, extra: Any) -> torch.Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.extra = extra
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, extra[0], False)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, weight, mean, variance = ctx.saved_tensors
        eps, count, team, real = ctx.extra
        spread = torch.rsqrt(variance + eps)
        direct, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, mean, spread, False, eps, [True, True, True]
        )
        # The mean and variance depend on every replica's images, so their share of the gradient is the team's.
        by_weight, by_bias = team.sum(torch.stack([grad_weight, grad_bias])) / count * (weight * spread * real)
        shape = (1, -1) + (1,) * (x.ndim - 2)
        slope = by_weight * spread
        direct.addcmul_(x, slope.view(shape), value=-1).add_((slope * mean - by_bias).view(shape))
        return direct, grad_weight, grad_bias, None, None, None


class TeamBatchNorm(TorchFunctionMode):
    """Inside this context, every kind of batch norm layer uses the statistics of the team's whole batch.

    PyTorch's SyncBatchNorm runs on GPUs only, and would mean rebuilding timm's layers. A replica without images
    runs a stand-in with `real=False`, which takes part in the collectives and counts for nothing.
    """

    def __init__(self, team: Team, real: bool) -> None:
        super().__init__()
        self.team, self.real = team, real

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
        own = x.numel() // x.shape[1]
        standardises_weights = running_mean is None and weight is None and not momentum  # as timm's StdConv2d does
        if not training or standardises_weights or (self.team.size == 1 and own > 1 and not x.is_cpu):
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        with torch.no_grad():
            mean, variance = _moments(x.float())
            mean = mean.to(torch.float32 if x.is_mps else torch.float64)
            sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (own * self.real)
            count, total, squares = self.team.sum(sums)
            count = count.clamp(min=1)
            mean, variance = (total / count).float(), (squares / count - (total / count) ** 2).clamp(min=0).float()
            count = count.float()
            if running_mean is not None and running_var is not None:
                step = momentum * (count > 1)  # one value has no variance to learn from
                running_mean.lerp_(mean, step)
                running_var.lerp_(variance * count / (count - 1).clamp(min=1), step)
        weight = torch.ones_like(mean) if weight is None else weight
        bias = torch.zeros_like(mean) if bias is None else bias
        return _Normalise.apply(x, weight, bias, mean, variance, (eps, count, self.team, self.real))

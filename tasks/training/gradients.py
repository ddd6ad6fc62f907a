"""Sums a model's gradients over the replicas that train it, bucket by bucket while the backward pass goes on.

DistributedDataParallel has such buckets too, but it cannot go on after a backward pass that ran out of memory. It also
regroups them after a process's first optimiser step, which would make a resumed training round differently.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tasks.training.team import Team


@dataclass(frozen=True)
class _Bucket:
    """Consecutive parameters whose gradients are sent together, and their range in the buffer of all gradients."""

    parameters: list[nn.Parameter]
    start: int
    stop: int


class Gradients:
    """A flat buffer that holds all of a model's gradients, and is summed over the replicas that share a training.

    For each batch, call `restart`, then `add` once per micro-batch, then `finish`. The buffer is sent in slices called
    buckets, from the last layer's to the first's, each exactly once per batch. So replicas that split their batches
    differently still make the same collective calls.
    """

    def __init__(self, parameters: list[nn.Parameter], team: Team, bucket_values: int) -> None:
        self.team = team
        self.buffer = torch.zeros(sum(parameter.numel() for parameter in parameters), device=parameters[0].device)
        self._buckets: list[_Bucket] = []
        self._sent: list[Callable[[], None]] = []  # for each bucket that has been sent, a function that waits for it
        self._overlaps: bool | None = None  # whether buckets may be sent during a backward pass; None until known
        members = []
        start = stop = len(self.buffer)
        for parameter in reversed(parameters):
            start -= parameter.numel()
            parameter.grad = self.buffer.as_strided(parameter.shape, parameter.stride(), start)
            members.append(parameter)
            if stop - start >= bucket_values or parameter is parameters[0]:
                self._buckets.append(_Bucket(members, start, stop))
                members = []
                stop = start

    @property
    def _unsent(self) -> list[_Bucket]:
        return self._buckets[len(self._sent) :]

    def restart(self) -> None:
        """Zero the gradients, to begin a batch or to retry one that ran out of memory.

        On a retry, gradients that were already sent to the other replicas are complete, so they are kept.
        """
        if self._unsent:
            self.buffer[: self._unsent[0].stop].zero_()

    def add(self, loss: torch.Tensor, last: bool) -> None:
        """Run a backward pass from `loss`, and add its gradients to the buffer.

        If this is a batch's `last` pass, each bucket is sent to the other replicas as soon as it is complete.
        """
        wanted = [parameter for bucket in self._unsent for parameter in bucket.parameters]
        arrivals: Counter[int] = Counter()
        with ExitStack() as hooks:
            if last and self.team.size > 1:
                on_gradient = partial(self._on_gradient, arrivals)
                for parameter in wanted:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
            if wanted:
                loss.backward(inputs=wanted if self._sent else None)
        if self._overlaps is None and arrivals:
            # The first pass is only watched: with re-entrant checkpointing, a gradient can arrive in instalments.
            self._overlaps = max(arrivals.values()) == 1

    def _on_gradient(self, arrivals: Counter[int], parameter: torch.Tensor) -> None:
        """Count a parameter's gradient as computed, and send every bucket that is now complete."""
        arrivals[id(parameter)] += 1
        if not self._overlaps:
            return
        if arrivals[id(parameter)] > 1:
            raise RuntimeError("a gradient arrived twice in one backward pass. Checkpoint with use_reentrant=False.")
        while self._unsent and all(id(member) in arrivals for member in self._unsent[0].parameters):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._unsent[0]
        self._sent.append(self.team.start_sum(self.buffer[bucket.start : bucket.stop]))

    def finish(self) -> None:
        """Send the remaining buckets, and wait until the buffer holds the sum of all the replicas' gradients."""
        while self._unsent:
            self._send_next()
        sent = self._sent
        self._sent = []
        for wait in sent:
            wait()

"""A model's gradients in one buffer, added up over the team bucket by bucket while the backward pass goes on.

DistributedDataParallel has such buckets too, but it cannot go on after a backward pass that ran out of memory, and
it regroups them after a process's first step, which would make a resumed training round differently.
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
    parameters: list[nn.Parameter]
    start: int
    stop: int


class Gradients:
    """A step is `restart`, one or more calls of `add`, and `finish`.

    Buckets are sent from the last layer's to the first's, each once, whatever happens on this replica in between.
    So replicas that split their batches differently still make the same collective calls.
    """

    def __init__(self, parameters: list[nn.Parameter], team: Team, bucket_values: int) -> None:
        self.team = team
        self.buffer = torch.zeros(sum(parameter.numel() for parameter in parameters), device=parameters[0].device)
        self._buckets: list[_Bucket] = []
        self._sent: list[Callable[[], None]] = []  # for each bucket on its way, what waits for it
        self._overlaps: bool | None = None
        members, start, stop = [], len(self.buffer), len(self.buffer)
        for parameter in reversed(parameters):
            start -= parameter.numel()
            parameter.grad = self.buffer.as_strided(parameter.shape, parameter.stride(), start)
            members.append(parameter)
            if stop - start >= bucket_values or parameter is parameters[0]:
                self._buckets.append(_Bucket(members, start, stop))
                members, stop = [], start

    @property
    def _unsent(self) -> list[_Bucket]:
        return self._buckets[len(self._sent) :]

    def restart(self) -> None:
        """Forget what has been added. Buckets that an earlier try has sent were whole, and stand."""
        if self._unsent:
            self.buffer[: self._unsent[0].stop].zero_()

    def add(self, loss: torch.Tensor, last: bool) -> None:
        """A backward pass. During a step's `last` one, each bucket is sent as soon as it is whole."""
        wanted = [parameter for bucket in self._unsent for parameter in bucket.parameters]
        arrivals: Counter[int] = Counter()
        with ExitStack() as hooks:
            for parameter in wanted if last and self.team.size > 1 else ():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._arrived, arrivals)))
            if wanted:
                loss.backward(inputs=wanted if self._sent else None)
        if self._overlaps is None and arrivals:
            # The first pass is only watched: with re-entrant checkpointing, a gradient can arrive in instalments.
            self._overlaps = max(arrivals.values()) == 1

    def _arrived(self, arrivals: Counter[int], parameter: torch.Tensor) -> None:
        arrivals[id(parameter)] += 1
        if self._overlaps and arrivals[id(parameter)] > 1:
            raise RuntimeError("a gradient arrived twice in one backward pass. Checkpoint with use_reentrant=False.")
        while self._overlaps and self._unsent and all(id(one) in arrivals for one in self._unsent[0].parameters):
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._unsent[0]
        self._sent.append(self.team.start_sum(self.buffer[bucket.start : bucket.stop]))

    def finish(self) -> None:
        """Leave the team's sum in the buffer."""
        while self._unsent:
            self._send_next()
        sent, self._sent = self._sent, []
        for wait in sent:
            wait()

"""A strategy with a loss of its own, and that loss written out plainly to compare with."""

import torch.nn.functional as F

from tasks.training.strategies import Rand


class Steady(Rand):
    uses_unmasked = True
    weight: float = 2.0

    def loss(self, outputs):
        distance = (outputs.logits - outputs.unmasked[:, None]).square().mean(-1)
        return (outputs.cross_entropy() + self.weight * distance).mean(1)


def plain_loss(masked, unmasked, labels, margin):
    """The sum over the images of `Steady`'s loss, one view at a time."""
    total = 0
    for views, clean, label in zip(masked, unmasked, labels, strict=True):
        for logits in views:
            shifted = logits - margin * F.one_hot(label, len(logits))
            total = total + (F.cross_entropy(shifted, label) + 2 * (logits - clean).square().mean()) / len(views)
    return total

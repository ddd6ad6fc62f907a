"""Helpers for testing defences: a way to run a rule on given predictions, and a model that a patch can control."""

import json

import numpy as np
import torch
from torch import nn

from tasks.defences.answers import UNKNOWN, Answers, Inquiry


def cases_in(shared, name):
    """Read the reference cases in shared/expected/NAME.jsonl."""
    return [json.loads(line) for line in (shared / f"expected/{name}.jsonl").read_text().splitlines()]


def on_known_views(defence, top, label=None, margins=0, confidence=0, exhaustive=False):
    """Run a defence on one image whose prediction for each view is given in `top`.

    Return the verdict (or, without a label, the defended prediction), and the views that were requested, in order.
    """
    answers = Answers(defence.views)
    answers.margin[1 : 1 + np.size(margins)] = margins
    confidence = np.broadcast_to(confidence, top.shape)
    answers.confidence = np.ones(len(top))  # a rule must not read a confidence before it has asked for the view
    asked = []
    inquiry = Inquiry(answers, defence.views)
    rule = defence.answer(inquiry) if label is None else defence.verdict(inquiry, label, exhaustive)
    try:
        while True:
            views = next(rule)
            assert (answers.top[views] == UNKNOWN).all(), "a view was scored twice"
            assert len(set(views)) == len(views), "a view was scored twice"
            answers.top[views] = top[views]
            answers.confidence[views] = confidence[views]
            asked += views.tolist()
    except StopIteration as end:
        return end.value, asked


STUBBORN = (1000, 1001)
"""Patch values of which one visible pixel makes `Puppet` predict class 1 or class 2."""
ERRATIC = (1002, 1003)
"""Patch values that make `Puppet` predict an arbitrary class."""


class Puppet(nn.Module):
    """A classifier of constant one-channel images that does whatever a visible patch tells it to.

    A view without a patch is class 0, except that about one in `rarity` is wrong or unsure.
    """

    def __init__(self, size, rarity):
        super().__init__()
        self.rarity = rarity
        self.weights = torch.from_numpy(np.random.default_rng(0).integers(1 << 20, size=size))
        self.register_forward_hook(lambda *_: None)  # a hook turns the fast paths off

    def forward(self, x):
        values = x[:, 0].long()
        chance = (values * self.weights).sum(dim=(1, 2)) % 1_000_003
        patch = values.amax(dim=(1, 2))
        odd = chance % self.rarity == 0
        erratic = patch >= ERRATIC[0]
        label = torch.where(odd | erratic, chance // 7 % 3, 0)
        lead = torch.where(odd | erratic, 0.1 + chance // 100 % 5, 5.0)
        stubborn = (patch >= STUBBORN[0]) & ~erratic
        label = torch.where(stubborn, patch - STUBBORN[0] + 1, label)
        lead = torch.where(stubborn, 9.0, lead)
        return nn.functional.one_hot(label, 3) * lead[:, None]

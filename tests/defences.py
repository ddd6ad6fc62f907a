"""Defences' rules on views whose answers are given, and a model that does whatever an attacker would want."""

import json

import numpy as np
import torch
from torch import nn

from tasks.defences.answers import UNKNOWN, Answers, Inquiry


def cases_in(shared, name):
    return [json.loads(line) for line in (shared / f"expected/{name}.jsonl").read_text().splitlines()]


def on_known_views(defence, top, label=None, margins=0, confidence=None, exhaustive=False):
    """The verdict, or without a label the answer; and the views that were asked for, in order."""
    answers, asked = Answers(defence.views), []
    answers.margin[1:], answers.confidence = margins, confidence
    inquiry = Inquiry(answers, defence.views)
    rule = defence.answer(inquiry) if label is None else defence.verdict(inquiry, label, exhaustive)
    try:
        while True:
            views = next(rule)
            assert (answers.top[views] == UNKNOWN).all() and len(set(views)) == len(views), "a view was scored twice"
            answers.top[views] = top[views]
            asked += views.tolist()
    except StopIteration as end:
        return end.value, asked


STUBBORN, ERRATIC = (1000, 1001), (1002, 1003)
"""Patch values. One pixel of a stubborn patch makes a view class 1 or 2; an erratic one makes it anything."""


class Puppet(nn.Module):
    """Of constant images with one channel. A clean view is class 0, but wrong or unsure once in `rarity`."""

    def __init__(self, size, rarity):
        super().__init__()
        self.rarity, self.weights = rarity, torch.from_numpy(np.random.default_rng(0).integers(1 << 20, size=size))
        self.register_forward_hook(lambda *_: None)  # so that it is run as it is

    def forward(self, x):
        values = x[:, 0].long()
        chance, patch = (values * self.weights).sum(dim=(1, 2)) % 1_000_003, values.amax(dim=(1, 2))
        odd, erratic = chance % self.rarity == 0, patch >= ERRATIC[0]
        label = torch.where(odd | erratic, chance // 7 % 3, 0)
        lead = torch.where(odd | erratic, 0.1 + chance // 100 % 5, 5.0)
        stubborn = (patch >= STUBBORN[0]) & ~erratic
        label, lead = torch.where(stubborn, patch - STUBBORN[0] + 1, label), torch.where(stubborn, 9.0, lead)
        return nn.functional.one_hot(label, 3) * lead[:, None]

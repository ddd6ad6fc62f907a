"""Random models that are not functions of one image. Each must be refused, or get the plain model's verdicts.

`python -m tests.impure_models MINUTES` checks as many as it can in that time.
"""

import random
import sys
import time
from collections import Counter

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn

import masksweep
from benchmarks import literal
from tasks.defences.mask_sets import covering_set
from tasks.scoring.token_scorers import scorer_for
from tests.helpers import enlivened

SIDE, PATCH, CLASSES = 16, 3, 3
CLOSE_CALL = 1e-3  # of how far the logits move between views. Rounding may decide a closer call


class Fault(nn.Module):
    """A layer that adds `strength` times a forbidden signal, such as another image or noise, to its input."""

    def __init__(self, kind, strength, rng):
        super().__init__()
        self.kind, self.strength, self.number = kind, strength, rng.choice([2, 3, 7, 20])
        self.register_buffer("average", torch.zeros(()))
        self.generator, self.last = torch.Generator().manual_seed(0), None
        self.calls, hidden = 0, [0]
        self.count_out_of_sight = lambda: hidden.__setitem__(0, hidden[0] + 1) or hidden[0]

    def forward(self, x):
        return x + self.strength * getattr(self, self.kind)(x)

    def nothing(self, x):
        return torch.tanh(x)

    def previous_image(self, x):
        return torch.cat([torch.zeros_like(x[:1]), x[:-1]])

    def next_image(self, x):
        return torch.cat([x[1:], torch.zeros_like(x[:1])])

    def batch_mean(self, x):
        return -x.mean(0, keepdim=True)

    def batch_maximum(self, x):
        return x.amax(0, keepdim=True)

    def bounded_batch_mean(self, x):
        return torch.tanh(x.nan_to_num()).mean(0, keepdim=True)

    def large_neighbours(self, x):
        return F.relu(x - self.number).mean(0, keepdim=True)

    def large_batches(self, x):
        return x.mean(0, keepdim=True) if len(x) > self.number else torch.zeros_like(x)

    def place_in_batch(self, x):
        return (torch.arange(len(x)) >= self.number).view(-1, *[1] * (x.ndim - 1)) * x

    def batch_size(self, x):
        return x / len(x)

    def last_call(self, x):
        last, self.last = self.last, x.detach().mean(0, keepdim=True)
        return x * 0 if last is None or last.shape[1:] != x.shape[1:] else last

    def running_average(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean()
        return x * self.average

    def after_many_calls(self, x):
        self.calls += 1
        return x * (self.calls > 3 * self.number)

    def hidden_drift(self, x):
        return x * self.count_out_of_sight() / 10

    def noise(self, x):
        return torch.randn_like(x)

    def rare_noise(self, x):
        return x * (torch.rand(()) < 0.02)

    def own_generator(self, x):
        return x * (torch.rand((), generator=self.generator) < 0.02)

    def python_noise(self, x):
        return x * (random.random() < 0.02)

    def numpy_noise(self, x):
        return x * np.random.rand()

    def across_tokens(self, x):
        return -x.mean(1, keepdim=True)


FAULTS = [name for name in vars(Fault) if not name.startswith("_") and name != "forward"]
PURE = ("nothing", "across_tokens")


class Scaled(nn.Module):
    """A layer that multiplies logits by a factor and adds an offset to each class."""

    def __init__(self, factor, offset):
        super().__init__()
        self.register_buffer("offset", offset)
        self.factor = factor

    def forward(self, x):
        return x * self.factor + self.offset


def _scaled(rng):
    """Return a last layer that gives the logits a random size, and perhaps makes one of them huge."""
    offset = torch.zeros(CLASSES)
    offset[rng.randrange(CLASSES)] = rng.choice([0, 0, 0, 1e8, -1e8, -1e4])
    return Scaled(10.0 ** rng.choice([-6, -2, 0, 0, 0, 3, 6]), offset)


def _cnn(fault, rng):
    """Return a small CNN with the faulty layer at a random depth, and False, since its masks drop no tokens."""
    layers = [nn.Conv2d(3, 4, 4, 2), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(100, CLASSES)]
    layers.insert(rng.randrange(len(layers) + 1), fault)
    return nn.Sequential(*layers, _scaled(rng)), False


def _vit(fault, rng):
    """Return a small ViT with a faulty layer or a norm that mixes tokens, and True, since its masks drop tokens."""
    norm = rng.choice([None, "groupnorm1", "layernorm"])
    shape = {"img_size": SIDE, "patch_size": 2, "embed_dim": 8, "depth": 1, "num_heads": 2, "num_classes": CLASSES}
    model = timm.models.VisionTransformer(**shape, global_pool=rng.choice(["token", "avg"]))
    if norm:  # its channels are the 64 tokens
        model.patch_embed.norm = nn.GroupNorm(1, 64) if norm == "groupnorm1" else nn.LayerNorm((64, 8))
    if fault.kind != "nothing":
        owner, name = rng.choice([(model.patch_embed, "norm"), (model, "pos_drop"), (model.blocks[0], "norm1")])
        setattr(owner, name, nn.Sequential(getattr(owner, name), fault))
    for weight in (value for value in enlivened(model).parameters() if value.ndim > 1):
        nn.init.normal_(weight, std=0.4)
    return (masksweep.windowed(model, "8x1") if rng.random() < 0.6 else model), True


def random_model(seed):
    """Return a random model, whether its masks drop tokens, and the name of its fault."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind = rng.choice([*FAULTS, "nothing", "nothing"])
    model, drops = rng.choice([_cnn, _cnn, _vit])(Fault(kind, 10.0 ** rng.choice([-7, -3, -1, 0, 0, 1]), rng), rng)
    return model.eval(), drops, kind


def _plain_logits(model, drops, image, boxes):
    """Return one image's logits [M, M, classes] under each pair of masks, blanking and scoring one view at a time."""
    scorer, pairs = scorer_for(model, 0.0, drops), np.transpose(np.triu_indices(len(boxes)))
    logits = torch.empty(len(boxes), len(boxes), CLASSES)
    for first, second in pairs:
        view = image.clone()
        for top, left, bottom, right in boxes[[first, second]]:
            view[:, top:bottom, left:right] = 0
        found = scorer._engine.call(model, view[None], boxes[None, [first, second]])[0]
        logits[first, second] = logits[second, first] = found
    return logits


def _is_close_call(logits):
    """Return whether rounding could change the top class of any of the logits [M, M, classes]."""
    top = logits.flatten(0, 1).double().topk(2)
    moves = (logits.amax((0, 1)) - logits.amin((0, 1)))[top.indices].amax(1)
    return bool((top.values[:, 0] - top.values[:, 1] <= CLOSE_CALL * moves + 1e-5 * top.values[:, 0].abs()).any())


@torch.no_grad()
def check(seed):
    """Certify a random model, and return "refused" or "agreed". Fail if a verdict is not the plain model's."""
    model, drops, kind = random_model(seed)
    images = torch.randn(3, 3, SIDE, SIDE) * torch.tensor([0.3, 1, 4]).view(-1, 1, 1, 1)
    labels = torch.cat([model(image[None]).argmax(1) for image in images])
    masks = 6 if hasattr(model, "window") else 3  # fewer could hide all of its windows
    try:
        defended = masksweep.DefendedModel(model, f"{PATCH}px", masks, drop_tokens=drops)
        certificates = defended.certify(images, labels, exhaustive=True)
    except masksweep.InputError as error:
        assert kind not in PURE, f"seed {seed}: a sound model was refused: {error}"
        assert "function of one image" in str(error), f"seed {seed}: {error}"
        return "refused"
    boxes = covering_set((SIDE, SIDE), (PATCH, PATCH), masks, defended._scorer.unit((SIDE, SIDE))).boxes
    for image, label, certificate in zip(images, labels.tolist(), certificates, strict=True):
        logits = _plain_logits(model, drops, image, boxes)
        if not _is_close_call(logits):
            table = logits.argmax(-1).numpy()
            assert np.array_equal(certificate.table, table), f"seed {seed}: {kind}"
            assert certificate.certified == (table == label).all(), f"seed {seed}: {kind}"
            assert certificate.defended == literal.defended(table), f"seed {seed}: {kind}"
    return "agreed"


if __name__ == "__main__":
    deadline = time.monotonic() + 60 * float(sys.argv[1])
    seed = int(sys.argv[2]) if sys.argv[2:] else 0
    counts = Counter()
    while time.monotonic() < deadline:
        try:
            outcome = check(seed)
        except AssertionError as failure:
            print(failure, flush=True)
            outcome = "FAILED"
        counts["sound" if random_model(seed)[2] in PURE else "impure", outcome] += 1
        seed += 1
    print(f"{counts.total():,} models:", ", ".join(f"{n:,} {kind} {outcome}" for (kind, outcome), n in counts.items()))
    sys.exit(any(outcome == "FAILED" for _, outcome in counts))

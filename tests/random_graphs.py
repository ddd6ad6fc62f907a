"""Random CNNs with branches, views, in-place statements and other habits of hand-written code.

`python -m tests.random_graphs MINUTES [FIRST_SEED]` checks as many as it can in that time. The tests check 80.
"""

import sys
import time
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import literal
from tasks.core.boxes import NO_MASK
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import ViewScorer

CHANNELS, LIMIT = 4, 30.0  # a dim image stays far below the limit, so that only a bright one shows a lost clamp
LAYERS = [
    lambda rng: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=rng.random() < 0.5),
    lambda rng: nn.Conv2d(CHANNELS, CHANNELS, 1),
    lambda rng: nn.Conv2d(CHANNELS, CHANNELS, (3, 5), padding=(2, 2), dilation=(2, 1), groups=int(rng.choice([1, 2]))),
    lambda rng: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="circular"),
    lambda rng: nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS), nn.ReLU(True)),
    lambda rng: nn.BatchNorm2d(CHANNELS),
    lambda rng: nn.GroupNorm(2, CHANNELS),
    lambda rng: nn.MaxPool2d(3, 1, 1),
    lambda rng: nn.AvgPool2d(3, 1, 1, count_include_pad=rng.random() < 0.5),
    lambda rng: nn.ReLU(inplace=rng.random() < 0.5),
    lambda rng: nn.Hardtanh(-LIMIT, LIMIT, inplace=rng.random() < 0.5),
    lambda rng: nn.ReLU6(inplace=rng.random() < 0.5),
    lambda rng: nn.GELU(),
    lambda rng: nn.Identity(),
    lambda rng: nn.Dropout(0.5),
]
# {new} is a fresh name, {a} and {b} are earlier ones, and {layer} is a layer.
PURE = [
    *["{new} = {layer}({a})"] * 14,
    "{new} = {a} + {b}",
    "{new} = {a} * self.scale.view(1, -1, 1, 1)",
    "{new} = {a} - self.shift * 2",
    "{new} = {a}.contiguous()",
    "{new} = {a}.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)",
    "{new} = {a}.reshape({a}.shape[0], -1).reshape({a}.shape)",
    "{new} = {a}[:, :, :]",
    "{new} = {a}.flip(3)",
    "{new} = torch.cat([{a}[:, :2], {b}[:, 2:]], 1)",
    "{new} = {a} * {b}.mean((2, 3), keepdim=True).sigmoid()",
    "{new} = F.conv2d({a}, self.tied.weight, padding=1) + self.tied_norm(self.tied({b}))",
    "{new} = {a} + {b}; {new} += {a}; {new} = F.relu({new}, inplace=True)",
]
HAZARDS = [
    "{a}.clamp_(-LIMIT, LIMIT)",
    "{new} = {a}.clamp_(-LIMIT, LIMIT)",
    "{layer}({a})",
    "{a} += F.relu({b} - LIMIT)",
    "{a} *= ({b}.abs() / LIMIT).clamp(min=1).reciprocal()",
    "{a}[:, :2].clamp_(-LIMIT, LIMIT)",
    "{a}[:, 0] = {a}[:, 0].clamp(-LIMIT, LIMIT)",
    "{a}.contiguous().clamp_(-LIMIT, LIMIT)",
    "{a}.flatten(1).clamp_(-LIMIT, LIMIT)",
    "{a}.data.clamp_(-LIMIT, LIMIT)",
    "{a}.data = {a}.data.clamp(-LIMIT, LIMIT)",
    "{a}.detach().numpy().clip(-LIMIT, LIMIT, out={a}.detach().numpy())",
    "torch.clamp({a}, -LIMIT, LIMIT, out={a})",
    "F.hardtanh({a}, -LIMIT, LIMIT, True)",
    "{a}.copy_({a}.clamp(-LIMIT, LIMIT))",
    "images.clamp_(-LIMIT, LIMIT); {new} = {a} + self.second_stem(images)",
    "{new} = {a}.clamp(-LIMIT, LIMIT) if isinstance({a}, torch.Tensor) else {a}",
    "{new} = {a}.clamp(-LIMIT, LIMIT) if isinstance(self.tied, nn.Conv2d) else {a}",
    "{new} = torch.stack([x.clamp(-LIMIT, LIMIT) if x.max() > LIMIT else x for x in {a}.unbind()])",
]


def random_cnn(rng):
    """Return a random CNN in evaluation mode. Its `source` attribute holds the text of its forward method."""
    names, lines, layers = ["x0"], ["x0 = self.stem(images)"], nn.ModuleList()
    risk = rng.choice([0, 0.1, 0.3])
    for number in range(1, rng.integers(3, 12)):
        line = str(rng.choice(HAZARDS if rng.random() < risk else PURE))
        if "{layer}" in line and (not layers or rng.random() < 0.9):  # otherwise the last one runs twice
            layers.append(LAYERS[rng.integers(len(LAYERS))](rng))
        a = names[-1] if rng.random() < 0.7 else rng.choice(names)
        lines.append(line.format(new=f"x{number}", a=a, b=rng.choice(names), layer=f"self.layers[{len(layers) - 1}]"))
        names += [f"x{number}"] if "{new}" in line else []
    result = names[-1] if rng.random() < 0.5 else f"{names[-1]} + {rng.choice(names)}"
    source = "\n    ".join(["def forward(self, images):", *lines, f"return self.head({result})"])
    scope = {"torch": torch, "F": F, "nn": nn, "LIMIT": LIMIT}
    exec(source, scope)
    model = type("RandomCnn", (nn.Module,), {"forward": scope["forward"], "source": source})()
    stride = rng.integers(1, 3)
    model.stem, model.second_stem = (nn.Conv2d(3, CHANNELS, 3, int(stride), 1) for _ in range(2))
    model.layers, model.scale = layers, nn.Parameter(torch.rand(CHANNELS) + 0.5)
    model.tied, model.tied_norm = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS)
    model.register_buffer("shift", torch.randn(1, CHANNELS, 1, 1))
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(9 * CHANNELS, 5))
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    return model.eval()


def check(seed):
    """Set a scorer up on a dim image, and compare its logits for bright images with a random CNN's own.

    Return the number of views compared, and the names of the optimisations that the scorer used.
    """
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model, size = random_cnn(rng), rng.integers(9, 20, size=2)
    boxes = np.sort(rng.integers(0, size[:, None] + 1, size=(4, 2, 2)), axis=2).transpose(0, 2, 1).reshape(4, 4)
    table, techniques = np.vstack([boxes, np.zeros(4, int)]), Techniques(reuse=True, batch_size=int(rng.integers(1, 9)))
    scorer, views = ViewScorer(model, 0.3, techniques=techniques), 0
    pairs = np.array([(i, i) for i in range(4)] + [(i, j) for i in range(NO_MASK, 4) for j in range(i + 1, 4)])
    for images in (0.05 * torch.randn(1, 3, *size), 200 * torch.randn(2, 3, *size)):
        given = images.clone()
        for group in scorer.groups(images, boxes):
            ours = [
                group.score(np.full(len(part), i), *part.T) for i in range(len(group)) for part in np.split(pairs, [4])
            ]
            masked = [literal.forward(nn.Identity(), given[group.members], table[pair], 0.3) for pair in pairs]
            plain = literal.forward(model, torch.stack(masked, 1).flatten(0, 1), [])
            views += len(plain)
            error = float((torch.cat(ours) - plain).abs().max() / plain.abs().max())
            assert error < 1e-3, f"seed {seed}: off by {error:.2g}\n{model.source}"
            assert torch.equal(images, given), f"seed {seed}: off by {error:.2g}\n{model.source}"
        for tensor in model.state_dict().values():
            tensor.copy_(tensor * 1.05)
        scorer.refresh()
    return views, scorer.fast_paths()


if __name__ == "__main__":
    end = time.monotonic() + 60 * float(sys.argv[1])
    seed = int(sys.argv[2]) if sys.argv[2:] else 0
    totals = Counter()
    while time.monotonic() < end:
        try:
            views, paths = check(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r}" if not isinstance(error, AssertionError) else error, flush=True)
            views, paths = 0, ["FAILED"]
        totals.update({"graphs": 1, "views": views})
        totals.update(paths or ["run as they are"])
        seed += 1
    print(dict(totals))
    sys.exit(totals["FAILED"] > 0)

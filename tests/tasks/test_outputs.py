"""A model that returns probabilities or one logit gets the results of its logits, in the API and in sweeps."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import masksweep
from tasks.scoring import fast_paths
from tasks.scoring.scorer import REUSE
from tests import inputs
from tests.helpers import VIT_ARGS, command, lively, plan_of, run_here

IMAGES = torch.randn(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Ending(nn.Module):
    def __init__(self, model, end):
        super().__init__()
        self.model, self.end = model, end

    def forward(self, x):
        return self.end(self.model(x))


def confident(classes, factor=3):
    """Return a model whose logits are centred on `IMAGES`, so that masking changes its labels and its confidence."""
    model = lively("test_resnet", num_classes=classes)
    with torch.no_grad():
        model.fc.weight *= factor / model(IMAGES).std(0).mean()
        model.fc.bias -= model(IMAGES).mean(0)
    return model


def verdicts(model, labels, **settings):
    return masksweep.certify(model, IMAGES, labels, patch="3px", masks=6, **settings)


ENDINGS = {
    "softmax layer": lambda model: nn.Sequential(model, nn.Softmax(1)),
    "softmax method": lambda model: Ending(model, lambda x: x.softmax(-1).float().clone()),
    "softmax by hand": lambda model: Ending(model, lambda x: x.exp() / x.exp().sum(1, keepdim=True)),
    "log softmax": lambda model: nn.Sequential(model, nn.LogSoftmax(1)),
    "sigmoid layer": lambda model: nn.Sequential(model, nn.Sigmoid()),
    "sigmoid, clamped": lambda model: Ending(model, lambda x: x.sigmoid().cpu().clamp(1e-7, 1 - 1e-7)),
    "sigmoid by hand": lambda model: Ending(model, lambda x: 1 / (1 + (-x).exp())),
    "sigmoid in place": lambda model: Ending(model, torch.Tensor.sigmoid_),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_detection_sees_the_logits_confidence(ending):
    model = confident(3)
    labels, settings = model(IMAGES).argmax(1), {"defence": "detect", "rule": "minority_reports", "threshold": 0.6}
    expected = verdicts(model, labels, **settings)
    assert expected["certified"].nunique() == 2
    pd.testing.assert_frame_equal(verdicts(ENDINGS[ending](model), labels, **settings), expected)


def test_sigmoids_that_round_to_one_do_not_tie():
    model = confident(3)
    model.fc.bias.data += 100
    labels = model(IMAGES).argmax(1)
    assert verdicts(nn.Sequential(model, nn.Sigmoid()), labels)["undefended"].tolist() == labels.tolist()


def test_a_softmax_over_the_batch_is_still_refused():
    with pytest.raises(masksweep.InputError, match="other images of its batch"):
        verdicts(nn.Sequential(confident(3), nn.Softmax(0)), [0] * 6)


def test_a_final_softmax_costs_no_fast_path_and_leaves_the_model_alone(monkeypatch):
    monkeypatch.setattr(fast_paths, "LEAST_MULTIPLY_ADDS", 0)
    defended = masksweep.DefendedModel(model := nn.Sequential(confident(3), nn.Softmax(1)).train(), "3px", 6)
    defended(torch.randn(1, 3, 64, 64))
    assert REUSE in defended._scorer.fast_paths()
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model(IMAGES).sum(1), torch.ones(6))


def with_a_zero_logit(one, head):
    two = copy.deepcopy(one)
    layer = getattr(two, head)
    setattr(two, head, nn.Linear(layer.in_features, 2))
    getattr(two, head).load_state_dict({key: torch.cat([0 * row, row]) for key, row in layer.state_dict().items()})
    return two


ONE_LOGIT = {
    "as it is": lambda model: model,
    "flat": lambda model: Ending(model, lambda x: x.squeeze()),
    "sigmoid": lambda model: nn.Sequential(model, nn.Sigmoid()),
    "flat sigmoid": lambda model: Ending(model, lambda x: torch.sigmoid(x).view(-1)),
    "a sigmoid's column": lambda model: Ending(model, lambda x: x.sigmoid()[:, 0]),
    "two sigmoids' mean": lambda model: Ending(model, lambda x: (x.sigmoid() + (2 * x).sigmoid()) / 2),
    "a softmax's column": lambda model: Ending(model, lambda x: torch.cat([0 * x, x], 1).softmax(1)[:, 1:]),
    "traced": lambda model: torch.jit.trace(model, IMAGES),
    "traced sigmoid": lambda model: torch.jit.trace(nn.Sequential(model, nn.Sigmoid()).eval(), IMAGES),
}


@pytest.mark.parametrize("ending", ONE_LOGIT)
def test_one_logit_is_two_classes(ending):
    one = confident(1)
    rows = verdicts(ONE_LOGIT[ending](one), [0] * 6)
    assert rows["undefended"].tolist() == (one(IMAGES)[:, 0] > 0).tolist()
    assert not rows["certified"].all()
    pd.testing.assert_frame_equal(rows, verdicts(with_a_zero_logit(one, "fc"), [0] * 6))


def test_a_logit_that_happens_to_lie_from_0_to_1_is_still_a_logit():
    model = nn.Sequential(nn.Flatten(), nn.Tanh(), nn.Linear(3 * 32 * 32, 1))
    model[2].weight.data *= 1e-3
    model[2].bias.data[:] = 0.25
    assert verdicts(model, [1] * 6)["undefended"].tolist() == [1] * 6


def test_one_logit_with_windows():
    one = lively("vit_tiny_patch16_224", img_size=32, num_classes=1, **VIT_ARGS | {"patch_size": 4})
    one.head.bias.data -= masksweep.windowed(one, "8x1")(IMAGES).mean().item()
    ours, expected = (
        verdicts(masksweep.windowed(vit, "8x1"), [1] * 6) for vit in (one, with_a_zero_logit(one, "head"))
    )
    assert ours["undefended"].nunique() == 2
    pd.testing.assert_frame_equal(ours, expected)


def test_a_masker_gives_logits_to_train_on():
    masker = masksweep.Masker(model := nn.Sequential(confident(1), nn.Sigmoid()), "greedy_3x3", patch="3px")
    logits, targets = masker.logits(IMAGES, torch.arange(6) % 2)
    nn.functional.cross_entropy(logits, targets).backward()
    assert logits.shape == (6, 2)
    assert model[0].fc.weight.grad.abs().sum() > 0


NETS = """
import timm, torch

def net(num_classes, end, fixed=None):
    last = {"none": torch.nn.Identity(), "softmax": torch.nn.Softmax(1), "sigmoid": torch.nn.Sigmoid()}[end]
    return torch.nn.Sequential(timm.create_model("test_resnet", num_classes=fixed or num_classes), last)
"""
DETECT = {"kind": "detect", "masks": 6, "rule": ["hicert", "minority_reports"], "threshold": 0.8}


def own_sweep(here, state, names, ends, **args):
    (here / "nets.py").write_text(NETS)
    inputs.images(here, "data/{c}/{i}.png", names)
    scaled = {f"0.{key}": value * 1000 if key.startswith("fc.") else value for key, value in state.items()}
    torch.save(scaled, here / "w.pth")
    model = inputs.CNN | {"arch": "nets:net", "weights": "w.pth"}
    models = [model | {"name": end, "args": {"end": end} | args} for end in ends]
    return {"datasets": [{"name": "d", "path": "data"}], "models": models, "strategies": None, "evaluations": [DETECT]}


def test_a_sweeps_model_that_ends_in_a_softmax(here):
    run_here(**own_sweep(here, inputs.reader().state_dict(), inputs.NAMES, ["none", "softmax", "sigmoid"]))
    rows = masksweep.rows("s").pivot(index=["rule", "image"], columns="model", values=["alert", "certified"])
    assert rows["certified", "none"].any()
    for end in ("softmax", "sigmoid"):
        pd.testing.assert_frame_equal(rows.xs(end, axis=1, level=1), rows.xs("none", axis=1, level=1))
    assert command("save-model", "s", "--cell", "softmax", "-o", "m").code == 0
    assert torch.equal(masksweep.load_model("m").model(IMAGES), masksweep.load_model("s", "none").model(IMAGES))


@pytest.mark.parametrize("fixed", [None, 1])
def test_a_sweeps_own_model_with_one_logit(here, fixed):
    state = inputs.reader((0, 1)).state_dict()
    state |= {key: state[key][1:] - state[key][:1] for key in ("fc.weight", "fc.bias")}
    run_here(**own_sweep(here, state, inputs.NAMES[:2], ["none", "sigmoid"], fixed=fixed))
    rows = masksweep.rows("s")
    assert np.array_equal(rows["undefended"], rows["label"])
    assert rows["label"].nunique() == 2


def test_only_steps_that_read_a_softmax_models_scores_are_redone(here):
    sweep = own_sweep(here, inputs.reader().state_dict(), inputs.NAMES, ["none", "softmax"])
    sweep["evaluations"] = ["certify", "smooth", {"kind": "patch_drop", "drop": 0.5}, "attack", DETECT]
    plain, softmax = (
        {step.evaluation.kind for step in cell.evaluations if "returns" in step.identity}
        for cell in plan_of(**sweep).cells
    )
    assert plain == set()
    assert softmax == {"attack", "detect"}


def test_a_scripted_model_gives_the_plain_models_verdicts():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 1), nn.Sigmoid())
    pd.testing.assert_frame_equal(verdicts(torch.jit.script(model), [0] * 6), verdicts(model, [0] * 6))

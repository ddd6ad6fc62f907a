"""No fast path, and no model that is not a function of one image, may give a false certificate."""

import random

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import masksweep
from benchmarks import literal
from tasks.defences.double_masking import DoubleMasking
from tasks.defences.mask_sets import covering_set
from tasks.scoring import fast_paths, reuse
from tasks.scoring.audit import AuditFailed
from tasks.scoring.engine import ViewEngine
from tasks.scoring.fast_paths import Techniques
from tasks.scoring.scorer import REUSE, ViewScorer
from tasks.scoring.twins import CLASS_TOKEN, FUSED
from tests import random_graphs
from tests.helpers import VIT_ARGS, command, lively, plan_of, run_here, step_ids, write_sweep

DIM, BRIGHT = torch.full((1, 3, 32, 32), 0.1), torch.full((1, 3, 32, 32), 9.0)


def test_no_fast_path_differs_from_the_plain_model_on_random_graphs():
    views, paths = zip(*map(random_graphs.check, range(80)), strict=True)
    assert set(views) == {42}
    assert sum(REUSE in used for used in paths) >= 32, "too few of the graphs took the fast paths"


class Clamping(nn.Module):
    """Says class 1 if the mean of its features is over 2, which the clamp prevents."""

    def __init__(self):
        super().__init__()
        self.stem, self.limit = nn.Conv2d(3, 1, 1, bias=False), 1.0
        self.stem.weight.data.fill_(1)

    def clamp(self, x):
        x.clamp_(-self.limit, self.limit)
        return x

    def forward(self, x):
        mean = self.clamp(self.stem(x)).mean((2, 3))
        return torch.cat([2 - mean, mean - 2], 1)


@pytest.fixture
def large_enough_for_reuse(monkeypatch):
    monkeypatch.setattr(fast_paths, "LEAST_MULTIPLY_ADDS", 0)


def test_an_in_place_statement_is_not_lost(large_enough_for_reuse):
    rows = masksweep.certify(Clamping(), [(DIM, [0]), (BRIGHT, [1])], patch="5px", masks=3)
    assert rows["certified"].tolist() == [True, False]
    assert masksweep.DefendedModel(Clamping(), "5px", 3)(torch.cat([DIM, DIM, DIM, DIM, BRIGHT])).tolist() == [0] * 5


def test_a_model_that_is_changed_between_calls_is_taken_up(large_enough_for_reuse):
    class Pure(Clamping):
        def clamp(self, x):
            return x.clamp(-self.limit, self.limit)

    defended, images = masksweep.DefendedModel(model := Pure(), "5px", 3), torch.cat([DIM, BRIGHT])
    assert defended(images).tolist() == [0, 0]
    assert REUSE in defended._scorer.fast_paths()
    model.limit = 100.0
    assert defended(images).tolist() == [0, 1]


class Adapted(nn.Module):
    """A LoRA-like layer that shows its base's weights, and acts only on large inputs."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + F.relu(x - 3.2).sum(-1, keepdim=True)


@pytest.mark.parametrize("change", ["adapter", "method", "global hook"])
def test_the_class_token_trick_needs_an_unaltered_last_block(change, request):
    model = lively("vit_tiny_patch16_224", img_size=32, **VIT_ARGS)
    last = model.blocks[-1]
    if change == "adapter":
        last.attn.qkv = Adapted(last.attn.qkv)
    elif change == "method":
        last.forward = lambda x, forward=last.forward, **_: forward(x).clamp(-1e3, 1e3)
    else:
        request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda *_: None).remove)
    (scorer := ViewScorer(model)).logits(DIM)
    assert CLASS_TOKEN not in scorer.fast_paths()


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "regnety_002", "efficientnet_lite0", "torchvision"])
def test_library_cnns_are_still_admitted(name):
    import torchvision

    model = torchvision.models.resnet18() if name == "torchvision" else timm.create_model(name)
    scorer = ViewScorer(model.eval(), techniques=Techniques(reuse=True))
    DoubleMasking(covering_set((64, 64), (9, 9), 2).boxes).certify(scorer, torch.randn(1, 3, 64, 64), np.zeros(1, int))
    assert scorer.fast_paths() == {FUSED, REUSE}


def test_a_fault_that_only_later_images_show_fails_the_audit(monkeypatch):
    model, masks = lively("test_resnet"), covering_set((32, 32), (5, 5), 3)
    scorer = ViewScorer(model, techniques=Techniques(reuse=True))
    monkeypatch.setattr(reuse._Pass, "run", lambda self, pixels, run=reuse._Pass.run: run(self, pixels.clamp(max=5)))
    DoubleMasking(masks.boxes).certify(scorer, DIM, np.zeros(1, int))
    with pytest.raises(AuditFailed, match="AUDIT FAILED"):
        DoubleMasking(masks.boxes).certify(scorer, BRIGHT, np.zeros(1, int))


@pytest.mark.parametrize("mixed", [False, True])
def test_the_audit_goes_on_all_through_and_is_small(mixed):
    scorer = ViewScorer(lively("vit_tiny_patch16_224", img_size=32, **VIT_ARGS), mixed=mixed)
    DoubleMasking(covering_set((32, 32), (5, 5), 6).boxes).certify(
        scorer, torch.randn(4, 3, 32, 32), np.zeros(4, int), exhaustive=True
    )
    assert (scorer.passes, scorer.audit.views_checked) == (4 * 667, 11)


def test_a_failed_audit_commits_nothing_and_keeps_no_chunk(here, monkeypatch):
    def later_wrong(*arguments, forward=ViewEngine._forward):
        return forward(*arguments) + bool(list(here.glob("results/work/*/given/0")))

    monkeypatch.setattr(ViewEngine, "_forward", later_wrong)
    (state,) = run_here(strategies=None).states
    assert "AUDIT FAILED" in state.cause
    assert not list(here.glob("results/steps/*")) + list(here.glob("results/work/*"))


OWN_MODELS = """
import random, torch, torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, habit):
        super().__init__()
        self.stem, self.head, self.habit = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, num_classes), habit
        self.norm = nn.BatchNorm2d(4, track_running_stats=habit != "no running statistics")

    def forward(self, x):
        x = self.norm(self.stem(x))
        if self.habit == "dropout":
            x = F.dropout(x, 0.2)
        if self.habit == "rare dropout":
            x = F.dropout(x, 1e-6)
        if self.habit == "python's random":
            x = x + random.random()
        if self.habit == "batch mean":
            x = x - x.mean(0)
        if self.habit == "in place":
            x.clamp_(-1, 1)
        return self.head(x.flatten(1))
"""
IMPURE = {
    "dropout": "draws random numbers",
    "rare dropout": "draws random numbers",
    "python's random": "draws random numbers",
    "no running statistics": "layer 'norm' uses the statistics of the batch",
    "batch mean": "other images of its batch",
}


def own_model(here, habit):
    (here / "own.py").write_text(OWN_MODELS)
    return {"name": "m", "arch": "own:Net", "weights": "random", "image_size": 32, "args": {"habit": habit}}


@pytest.mark.parametrize("habit", IMPURE)
def test_a_model_that_is_not_a_function_of_one_image_is_refused(here, habit):
    exec(OWN_MODELS, scope := {"random": random})
    model, images = scope["Net"](10, habit), torch.randn(3, 3, 32, 32)
    with pytest.raises(masksweep.InputError, match=f"function of one image.*{IMPURE[habit]}"):
        masksweep.certify(model, images, [0, 1, 2], patch="5px")
    with pytest.raises(masksweep.InputError, match=IMPURE[habit]):
        masksweep.DefendedModel(model, "5px")(images[:1])
    for kind in ("certify", "attack", "adversarial_patch"):
        refused = command("run", write_sweep(models=[own_model(here, habit)], evaluations=[kind]))
        assert refused.code == 2
        assert IMPURE[habit] in refused.text
        assert not (here / "results").exists()


def test_a_model_with_a_state_is_refused():
    class Counting(Clamping):
        def forward(self, x):
            self.limit += 1
            return super().forward(x)

    with pytest.raises(masksweep.InputError, match="other logits each time"):
        masksweep.DefendedModel(Counting(), "5px")(BRIGHT)


def test_such_a_model_can_still_be_trained_and_occluded(here):
    evaluations = [{"kind": "patch_drop", "drop": 0.5}]
    opened = run_here(models=[own_model(here, "dropout")], strategies=["greedy"], evaluations=evaluations)
    assert opened.states[0].status == "done"


@pytest.mark.parametrize(
    ("habit", "released"), [("none", "395d7e c36a98 e0087f d2868d"), ("in place", "712269 7a1ff2 2517b4 15a3d6")]
)
def test_only_steps_that_scored_a_mistraced_model_lose_their_released_ids(here, habit, released):
    ids = [step[:6] for step in step_ids(plan_of(models=[own_model(here, habit)], strategies=["plain", "greedy"]))]
    kept = [ours == theirs for ours, theirs in zip(ids, released.split(), strict=True)]
    assert kept == ([True] * 4 if habit == "none" else [True, False, False, False])


def test_a_subclass_that_does_more_than_its_stages_has_no_sites(here):
    (here / "sub.py").write_text(
        "import timm\nclass Clamped(timm.models.VisionTransformer):\n"
        "    def forward(self, x): return super().forward(x.clamp(-99, 99))\n"
    )
    model = {
        "name": "m",
        "arch": "sub:Clamped",
        "weights": "random",
        "image_size": 32,
        "args": VIT_ARGS | {"img_size": 32},
    }
    opened = run_here(models=[model], strategies=None, evaluations=[{"kind": "feature_drop", "drop": 0.5, "site": 1}])
    assert "sites are unknown" in opened.states[0].cause


def test_a_model_that_writes_to_its_input_leaves_the_callers_images_alone():
    class Normalising(Clamping):
        def forward(self, x):
            return super().forward(x.sub_(0.2))

    defended, images = masksweep.DefendedModel(model := Normalising(), "5px", 3), torch.rand(2, 3, 32, 32)
    before, tables = images.clone(), literal.tables(model, images, covering_set((32, 32), (5, 5), 3).boxes)
    for _ in range(2):
        assert defended(images).tolist() == list(map(literal.defended, tables))
        assert torch.equal(images, before)

"""The product's main job on the stand-in card: real weights and images, a replica's own code, and a real compile."""

import shutil

import pandas as pd
import pytest
import torch
from PIL import Image
from timm.data import ImageNetInfo

import masksweep
from orchestrator.execute import evaluation
from tasks.scoring import fast_paths
from tasks.scoring.scorer import COMPILED, REUSE, ViewScorer
from tasks.scoring.twins import CLASS_TOKEN, FUSED
from tests.helpers import run_here
from tests.standin import StandIn

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")]
VIT, R18 = "google/vit-base-patch16-224", "resnet18.a1_in1k"
TIMMS_TRANSFORM = {"crop": 0.9, "resize": "short_side", "interpolation": "bicubic"}  # the ViT's references used it
VERDICT = ["image", "label", "undefended", "defended", "certified"]


def lay_out(folder, source, evaluated, training):
    """Lay out a data set of links. A third split holds every ImageNet class, so that training keeps the head."""
    images = sorted(source.glob("*/*.JPEG"))
    others = [image for image in images if str(image.relative_to(source)) not in evaluated][:training]
    links = [(f"val/{name}", source / name) for name in evaluated]
    links += [(f"train/{image.relative_to(source)}", image) for image in others]
    links += [(f"test/{synset}/unused.JPEG", images[0]) for synset in ImageNetInfo().label_names()]
    for name, target in links:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)


def losses(opened):
    return opened.store.table(opened.states[-1].training, "curves.parquet")["loss"].to_pylist()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("model", "every", "training", "precision"),
    [
        (R18, 67, 2, "mixed"),
        *(
            pytest.param(*case, precision, marks=pytest.mark.slow)
            for case in [(R18, 5, 8), (VIT, 1, 2)]
            for precision in ("fp32", "mixed")
        ),
    ],
)
def test_greedy_training_and_then_certificates(shared, here, monkeypatch, caplog, model, every, training, precision):
    expected = pd.read_csv(shared / "expected/certify.csv").query("model == @model and masks_per_side == 3")[::every]
    lay_out(here / "data", shared / "data/imagenet-200/val", set(expected["image"]), training)
    sweep = {
        "datasets": [{"name": "imagenet", "path": here / "data"}],
        "models": [{"name": VIT, "preprocess": TIMMS_TRANSFORM} if model == VIT else model],
        "strategies": ["pretrained", "greedy"],
        "patch": "3%",
        "train": {"epochs": 2, "batch_size": training, "lr": 1e-4, "precision": precision},
        "evaluations": [{"kind": "certify", "masks": 3, "precision": precision}],
    }
    paths, prepare = {}, ViewScorer.prepare
    with monkeypatch.context() as patch, StandIn(tensor_cores=True) as card:
        # What a long cell on a real card would choose, with batches that two cores can afford.
        patch.setattr(evaluation, "COMPILE_FROM_PASSES", 0)
        patch.setattr(fast_paths, "is_faster", lambda work, rival, device: True)
        patch.setattr(fast_paths, "reuse_pays", lambda reuser, boxes: model == R18)
        patch.setattr(fast_paths, "batch_size_for", lambda image: 8)
        patch.setattr(ViewScorer, "prepare", lambda self, images: paths.setdefault(self, prepare(self, images)))
        opened = run_here(device=card.device, **sweep)
    assert [state.status for state in opened.states] == ["done"] * 2
    assert not [record for record in caplog.records if record.name.startswith("tasks")]

    rows = masksweep.rows("s").set_index("strategy")
    assert rows.loc["pretrained", VERDICT].values.tolist() == expected[VERDICT].values.tolist()
    reuses = model == R18 and precision == "fp32"
    searching = {FUSED} | ({CLASS_TOKEN} if model == VIT else {REUSE} if reuses else set())
    certifying = searching | (set() if reuses else {COMPILED})
    assert [scorer.fast_paths() for scorer in paths] == [searching, certifying, certifying]
    print(len(expected), "images;", [(s.passes, s.rescored) for s in paths], card.compiled_calls, "compiled calls")

    # The trained model: its verdicts are the CPU's with the same weights, and its losses those of a CPU training.
    saved, trained = masksweep.load_model("s", "greedy"), rows.loc["greedy"]
    images = torch.stack(
        [saved.transform(Image.open(here / "data/val" / name).convert("RGB")) for name in trained["image"]]
    )
    on_cpu = masksweep.certify(saved.model, images, trained["label"].tolist(), patch="3%", masks=3)
    assert trained[VERDICT[1:]].values.tolist() == on_cpu[VERDICT[1:]].values.tolist()
    (here / "cpu").mkdir()
    sweep |= {"strategies": ["greedy"], "evaluations": [{"kind": "shuffle", "grid": 1}]}
    plain = run_here(here / "cpu", **sweep | {"train": sweep["train"] | {"precision": "fp32"}})
    print(losses(opened), losses(plain))
    assert losses(opened) == pytest.approx(losses(plain), rel=1e-3 if precision == "fp32" else 0.1)

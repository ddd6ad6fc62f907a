"""The attacks in sweeps: their strength, their metrics, plug-ins, patch files, the report, and mistakes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from ruamel.yaml import YAML

import masksweep
from orchestrator.store import layout
from orchestrator.store.steps import Store
from tasks.defences import built_in
from tasks.evaluations.tally import Part
from tests.helpers import ROOT, TINY, VIT_ARGS, command, plan_of, run_here, step_ids, without_ray, write_sweep
from tests.quick_report import write_quick_report

PAGE = (ROOT / "docs/attacks.md").read_text()
CODE = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
EXAMPLES = [YAML(typ="safe").load(block) for block in re.findall(r"```yaml\n(.*?)```", PAGE, re.S)]
PURIFIER = """
import numpy as np, torch, masksweep

@masksweep.register
class Mine(masksweep.Purifier):
    kind = "mine"

    def purify(self, pixels):
        return {}
"""
BLIND_MODEL = """
import timm, torch

class Blind(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.net = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=num_classes, **{})

    def forward(self, images):
        return self.net((images * 64).round() / 64)
"""
TRAINED = {
    "datasets": [{"name": "digits", "limit": {"eval": 40}}],
    "models": [TINY | {"args": VIT_ARGS | {"embed_dim": 32}}],
    "strategies": ["plain"],
    "patch": "10px",
    "train": {"epochs": 12, "optimizer": "adamw", "lr": 5e-3, "schedule": "one_cycle"},
}
BARE = {"kind": "attack", "defence": "none"}
UNIVERSAL = {"kind": "adversarial_patch", "defence": "none", "steps": 40, "patch": "14px"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    run_here(folder := tmp_path_factory.mktemp("attacked"), **TRAINED, evaluations=[BARE])
    return folder / "results"


@pytest.fixture
def attack(store, here):
    """A function that runs evaluations on the trained model, and returns each metric by title."""
    shutil.copytree(store, "results")

    def attack(*evaluations, **changes):
        for state in run_here(**TRAINED | changes, evaluations=list(evaluations)).states:
            assert state.status == "done", state.cause
        return masksweep.results("s").pivot_table(index="title", columns="metric", values="value")

    return attack


@pytest.mark.heavy
def test_a_plain_model_falls_bare_behind_rounding_and_to_queries_alone(attack):
    Path("p.py").write_text(PURIFIER.format("(pixels * 7).round() / 7"))
    by_queries = BARE | {"method": "random_search", "queries": 1500}
    values = attack(BARE | {"defence": ["none", "mine", "jpeg"]}, by_queries, plugins=["p.py"])
    assert len(values) == 4
    assert (values["defended_accuracy"] > 0.75).all()
    assert (values["attacked_accuracy"] <= 0.25).all()
    assert "certified_accuracy" not in values
    assert not values["fallback_rate"].any()
    rows = masksweep.rows("s")
    was_wrong = rows["defended"] != rows["label"]
    assert (rows["queries_used"][was_wrong] == 0).all()
    assert (rows["method_used"][~was_wrong] == rows["method"][~was_wrong]).all()
    assert rows["queries_used"].max() <= 1500


@pytest.mark.heavy
def test_an_attack_that_knows_of_lgs_beats_one_that_does_not(attack):
    values = attack({"kind": "attack", "defence": "lgs", "smoothing": 1.5, "adaptive": [True, False], "tries": 1})
    knowing, blind = (values.loc[values.index.str.contains("not adaptive") == flag].iloc[0] for flag in (False, True))
    assert knowing["attacked_accuracy"] < blind["attacked_accuracy"]


@pytest.mark.heavy
def test_targets_and_the_success_rate(attack):
    values = attack(BARE | {"target": ["Least likely", "random", 3], "patch": "4px", "tries": 1, "steps": 10})
    for title, rows in masksweep.rows("s").groupby("title"):
        counted = rows[(rows["defended"] == rows["label"]) & (rows["target_label"] != rows["label"])]
        assert values.loc[title, "attack_success_rate"] == (counted["attacked"] == counted["target_label"]).mean()
        assert values.loc[title, "attacked_accuracy"] == (rows["attacked"] == rows["label"]).mean()
        assert (
            (rows["target_label"] == 3).all() if "target 3" in title else (rows["target_label"] != rows["label"]).all()
        )
    rates = values["attack_success_rate"].rename(lambda title: title.split("/")[3])
    assert rates["target least_likely"] < rates["target random"] < 1


@pytest.mark.heavy
def test_rows_say_when_random_search_took_over(attack):
    Path("blind.py").write_text(BLIND_MODEL.format(TRAINED["models"][0]["args"]))
    model = {"name": "blind", "arch": "blind:Blind", "weights": "random", "image_size": 32}
    values = attack(BARE | {"starts": 0, "queries": 500}, UNIVERSAL | {"queries": 10}, models=[model])
    assert (values["fallback_rate"] > 0.1).all()
    assert values["attacked_accuracy"].iloc[1] <= 0.25
    for kind in ("attack", "adversarial_patch"):
        assert "random_search, for lack of a gradient" in set(masksweep.rows("s", kind)["method_used"])


@pytest.mark.heavy
def test_a_random_purifier_falls_and_gives_the_same_rows_again(attack):
    Path("p.py").write_text(PURIFIER.format("pixels + 0.05 * torch.randn_like(pixels) * np.random.rand()"))
    evaluation = BARE | {"defence": "mine", "tries": 1, "steps": 15, "starts": 4}
    assert attack(evaluation, plugins=["p.py"])["attacked_accuracy"].item() <= 0.25
    first = masksweep.rows("s")
    run_here(**TRAINED, evaluations=[evaluation], plugins=["p.py"], redo=["attack"])
    pd.testing.assert_frame_equal(masksweep.rows("s"), first)


@pytest.mark.heavy
@pytest.mark.parametrize("draw", ["np.random.rand()", "OWN.random()"])
def test_a_purifier_that_is_seldom_random_is_not_broken_by_luck(attack, draw):
    code = PURIFIER.format(f"torch.stack([image * ({draw} > 0.005) for image in pixels])")
    Path("p.py").write_text(code + "OWN = np.random.default_rng(0)")
    by_queries = BARE | {"defence": ["none", "mine"], "method": "random_search", "queries": 300, "patch": "1px"}
    bare, purified = sorted(attack(by_queries, plugins=["p.py"])["attacked_accuracy"], reverse=True)
    assert purified > bare - 0.2 > 0.3  # luck would leave about a quarter of them


def test_an_unfinished_steps_chunks_from_before_the_new_columns_are_computed_again(here):
    plan = plan_of(strategies=None, evaluations=[UNIVERSAL | {"steps": 1}])
    step = plan.cells[0].evaluations[0].id
    earlier = Part(pa.table({"image": ["0"], "label": [0], "prediction": [0]}), readable=4)
    Store("results").files.write_sealed(layout.chunk(step, None, 0), earlier.to_bytes())
    run_here(strategies=None, evaluations=[UNIVERSAL | {"steps": 1}])
    assert masksweep.rows("s")["clean"].notna().sum() == 12


@pytest.mark.heavy
def test_a_saved_patch_gives_the_same_rows_and_its_pixels_decide_the_id(attack):
    shaped = {"rotate": 30, "scale": 0.8, "target": 3, "patch": "14px"}
    attack(UNIVERSAL | shaped | {"outline": "circle"})
    made = masksweep.rows("s")
    shutil.copy(f"results/steps/{made['step_id'][0]}/patch.png", "p.png")
    assert (Image.open("p.png").size, Image.open("p.png").getpixel((0, 0))[3]) == ((14, 14), 0)
    ready = {"kind": "adversarial_patch", "defence": "none", "image": "p.png"} | shaped
    attack(ready)
    used = masksweep.rows("s")
    columns = ["image", "prediction", "defended", "patch_top", "patch_left"]
    pd.testing.assert_frame_equal(used[columns], made[columns])
    assert set(used["patch_image"]) == {"p.png"}

    def planned(folder=".", **changes):
        return plan_of(folder, **TRAINED, evaluations=[ready | changes]).cells[0].evaluations[0]

    Path("elsewhere").mkdir()
    shutil.copy("p.png", "elsewhere/q.png")
    assert planned("elsewhere", image="q.png").id == used["step_id"][0]
    assert planned(patch="7px").title.endswith("resized from 14px")
    Image.open("p.png").rotate(90).save("p.png")
    assert planned().id != used["step_id"][0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "evaluation",
    [
        {"kind": "attack", "method": "random_search", "queries": 200},
        {"kind": "attack", "method": "guess", "target": "least_likely"},
        {"kind": "adversarial_patch", "steps": 30, "rotate": 45, "outline": "circle", "adaptive": True},
    ],
    ids=["random search", "a plug-in with a target", "a universal patch"],
)
def test_the_audit_wraps_every_attack(attack, monkeypatch, evaluation):
    build = built_in._built.__wrapped__

    def small_masks(defence, patch, image, unit):
        certifier = build(defence, "1px", image, unit)
        certifier.views.boxes = np.minimum(certifier.views.boxes, 2)
        return certifier

    monkeypatch.setattr(built_in, "_built", small_masks)
    Path("p.py").write_text(CODE)
    evaluations = ["certify", evaluation | {"masks": 2, "patch": "20px"}]
    (state,) = run_here(**TRAINED, plugins=["p.py"], evaluations=evaluations).states
    assert "AUDIT FAILED" in state.cause
    assert masksweep.load_model("s").config["certified_accuracy"] is None


@pytest.mark.heavy
def test_only_a_patch_that_fits_has_a_certified_accuracy_and_none_is_saved_from_it(attack):
    values = attack(UNIVERSAL | {"defence": "certify", "masks": 3, "patch": "8px", "steps": 2, "rotate": [0, 45]})
    assert values["certified_accuracy"].isna().tolist() == [False, True]
    assert masksweep.load_model("s").config["certified_accuracy"] is None


@pytest.mark.heavy
def test_the_documented_plug_ins_and_their_report(attack):
    Path("my_attacks.py").write_text(CODE)
    quick = {"kind": "attack", "steps": 3, "tries": 1, "patch": ["3px", "5px"]}
    certified = quick | {"defence": ["none", {"kind": "certify", "masks": 3}, {"kind": "detect", "masks": 3}]}
    sweep = TRAINED | EXAMPLES[-1] | {"evaluations": [*EXAMPLES[-1]["evaluations"], certified, UNIVERSAL]}
    with without_ray():
        ran = command("run", write_sweep(**sweep))
    assert ran.code == 0, ran.text
    usual, with_alerts = ran.text.split("Counting a correct label or alert:")
    assert "attacked (upper bound)" in usual
    assert "defence detect" not in usual
    assert "defence detect" in with_alerts
    assert set(masksweep.results("s").dropna(subset="guesses")["side"]) == {3, 5}

    write_quick_report("out")
    table = Path("out/tables/attack.md").read_text()
    header = next(line for line in table.splitlines() if line.startswith("|"))
    assert re.search(r"Defence.*Attacked \(upper bound\).*Clean.*Certified \(lower bound\).*Attack success", header)
    assert "correct label or alert" in header
    assert "No gradient" not in header
    assert all(
        f"| {name}" in table
        for name in ("none", "blur, side 5", "double masking, 3\u00d73 masks", "detection, 3\u00d73 masks")
    )
    figures = {path.stem for path in Path("out/figures").glob("*.pdf")}
    assert "attack-gallery-digits-tiny" in figures
    assert any(name.startswith("attack-success") for name in figures)
    assert any(name.startswith("adversarial-patch-success") for name in figures)
    assert "Certified (lower bound)" in Path("out/figures/attack-attacked-accuracy-by-patch.pdf").read_text()


def test_the_documented_evaluations_are_planned_and_ids_ignore_how_they_are_written(here):
    def ids(*evaluations):
        return step_ids(plan_of(strategies=None, evaluations=list(evaluations)))

    assert len(set(ids(*EXAMPLES[0]["evaluations"]))) == 6
    nested = {
        "kind": "attack",
        "defence": {"kind": "jpeg", "quality": 9},
        "method": {"kind": "Random search", "queries": 7},
    }
    assert ids(nested) == ids(BARE | {"defence": "jpeg", "quality": 9, "method": "random_search", "queries": 7})
    assert ids("attack") == ids({"kind": "attack", "method": "gradient", "adaptive": True, "target": None})


def test_a_target_may_be_an_imagenet_class_in_english(here):
    for synset in ("n01440764", "n04442312"):
        Path("d", synset).mkdir(parents=True)
        Image.new("RGB", (40, 40), synset[-2:] == "12").save(f"d/{synset}/a.png")
    sweep = {"datasets": [{"name": "d", "path": "d"}], "models": [TINY], "strategies": None}
    (step,) = plan_of(**sweep, evaluations=[BARE | {"target": ["Toaster", "n04442312", 1]}]).cells[0].evaluations
    assert step.title.endswith("target toaster")


@pytest.mark.parametrize(
    ("by", "scored_by"),
    [(None, "attack/5px/defence none/attacked_accuracy"), ("attack", "attack/5px/6x6/certified_accuracy")],
)
def test_what_tuning_ranks_by(here, by, scored_by):
    data = [{"name": "digits", "limit": 20, "holdout": "20%"}]
    plan = plan_of(datasets=data, train={"lr": [0.1, 0.2]}, tune={"by": by} if by else {}, evaluations=[BARE])
    assert plan.cells[0].validator.scored_by == scored_by


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ("lgs", "lgs certifies nothing, so attack it"),
        (BARE | {"masks": 3}, "masks is a setting of defence: certify or detect, not of none"),
        (BARE | {"fill": "drop"}, "fill cannot be 'drop'"),
        (BARE | {"defence": "lgs", "overlap": 15}, "must be below block"),
        (BARE | {"method": "random_serch"}, "Did you mean 'random_search'"),
        (BARE | {"method": "random_search", "steps": 3}, "steps is a setting of method: gradient"),
        (BARE | {"method": {"kind": "gradient", "steps": 3}, "steps": 4}, "given both"),
        (BARE | {"queries": 0}, "greater than or equal to 1"),
        (BARE | {"target": "toaster"}, "no class 'toaster'"),
        (BARE | {"target": 10}, "from 0 to 9"),
        (BARE | {"target": -1}, "no class '-1'"),
        (BARE | {"target": True}, "is not a target"),
        (UNIVERSAL | {"scale": 0}, "greater than 0"),
        (UNIVERSAL | {"method": "random_search"}, "steps is a setting of method: gradient"),
        (UNIVERSAL | {"image": "clear.png"}, "steps has no use"),
        ({"kind": "adversarial_patch", "image": "clear.png", "target": "random"}, "Name it"),
        ({"kind": "adversarial_patch", "image": "clear.png"}, "wholly transparent"),
        ({"kind": "adversarial_patch", "image": "absent.png"}, "No such file"),
        ({"kind": "adversarial_patch", "image": "s.yaml"}, "cannot be read"),
    ],
)
def test_mistakes_are_refused_at_their_line(here, evaluation, message):
    Image.new("RGBA", (5, 5)).save("clear.png")
    with pytest.raises(masksweep.InputError, match=r"s\.yaml:\d+.*" + re.escape(message)):
        plan_of(evaluations=[evaluation])


@pytest.mark.parametrize(
    ("code", "changes", "message"),
    [
        (PURIFIER.format("pixels * 255"), {"defence": "mine"}, "Return pixels from 0 to 1"),
        (PURIFIER.format("pixels * torch.nan"), {"defence": "mine"}, "Return pixels from 0 to 1"),
        (PURIFIER.format("pixels[:, :1]"), {"defence": "mine"}, "like its input"),
        (PURIFIER.format("None"), {"defence": "mine"}, "it returned None"),
        (CODE.replace("batch.submit(rows, patches, corners)", "pass"), {"method": "guess"}, "would count as robust"),
    ],
)
def test_a_faulty_plug_in_fails_instead_of_giving_a_number(here, code, changes, message):
    Path("p.py").write_text(code)
    (state,) = run_here(plugins=["p.py"], strategies=None, evaluations=[BARE | changes]).states
    assert message in state.cause

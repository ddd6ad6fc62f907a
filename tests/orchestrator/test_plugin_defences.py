"""Tests of a user's own defence in a sweep: its evaluation, the attack on it, its saved model, and its mistakes."""

import json
import pickle
import re
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from ruamel.yaml import YAML

import masksweep
from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.mirror import sync_sweep
from tasks.core.registry import DEFENCES, EVALUATIONS
from tasks.defences.mask_sets import covering_set
from tasks.evaluations.loaded_model import Chunk
from tests.helpers import ROOT, command, plan_of, run_here, step_ids, without_ray, write_sweep
from tests.quick_report import write_quick_report

PAGE = (ROOT / "docs/writing-a-defence.md").read_text()
(AGREE,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
SWEEP = YAML(typ="safe").load(re.findall(r"```yaml\n(.*?)```", PAGE, re.S)[0])
VOTE = """
import masksweep

@masksweep.register
class Vote(masksweep.Defence):
    kind = "vote"
    promise = "right"

    def labels(self, views):
        return views.logits(views.mask_set(3).boxes[:, None]).argmax(-1)

    def predict(self, views):
        return self.labels(views).mode(dim=1).values

    def certify(self, views, labels):
        return (self.labels(views).cpu().numpy() == labels[:, None]).all(1)
"""


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    """The folder in which the page's sweep has run, for tests to copy."""
    folder = tmp_path_factory.mktemp("documented")
    (folder / "agree.py").write_text(AGREE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for registry in (DEFENCES, EVALUATIONS):
            registry.all()
            patch.setattr(registry, "_classes", dict(registry._classes))
        (state,) = run_here(**SWEEP).states
    assert state.status == "done", state.cause
    return folder


@pytest.fixture
def finished(documented, here):
    shutil.copytree(documented, here, dirs_exist_ok=True)


def evaluation_images():
    loaded = load_untrained(plan_of(file="other.yaml", datasets=SWEEP["datasets"]).cells[0], torch.device("cpu"))
    return Chunk(loaded, loaded.images.decode(np.arange(len(loaded.images))))


@pytest.mark.heavy
def test_the_documented_defence_is_certified_attacked_and_reported(finished, here):
    values = masksweep.results("s").pivot(index="title", columns="metric", values="value")
    agree, attack = values.loc["agree/5px/side 4"], values.loc["attack/5px/defence agree/side 4/steps 10/tries 2"]
    assert 0 < agree["certified_accuracy"] == attack["certified_accuracy"] <= attack["attacked_accuracy"]
    assert 0 < agree["alert_rate"] < 1
    rows = masksweep.rows("s", "agree")
    assert rows.groupby("side")["passes"].unique().map(list).to_dict() == {3: [9], 4: [16]}
    write_quick_report("out")
    figure = (here / "out/figures/defences-digits.pdf").read_text()
    assert figure.count("Certified against") == 1, "one panel, since the promises are the same"
    assert all(name in figure for name in ("agree, side 4", "certified detection, 3\u00d73", "(correct label or"))


@pytest.mark.heavy
def test_its_saved_model_carries_the_code_and_runs_it_only_if_unchanged_or_trusted(finished, here):
    assert masksweep.load_model("s").config["defence"]["defence"] == "detect"
    saved = command("save-model", "s", "--evaluation", "agree,side=3", "-o", "m")
    assert "with the defence agree (side 3)" in " ".join(saved.text.split())
    assert (here / "m/code/agree.py").read_text() == AGREE
    chunk, rows = evaluation_images(), masksweep.rows("s", "agree").query("side == 3")
    assert masksweep.load_model("m").defended(chunk.images).tolist() == rows["defended"].tolist()

    (here / "agree.py").write_text(AGREE.replace("top[:, 0], masksweep.ALERT", "top[:, 0], 0"))
    plan_of(file="other.yaml", plugins=["agree.py"])
    edited = DEFENCES.find("agree")
    with pytest.raises(masksweep.InputError, match=r"agree\.py has changed.*trust_code"):
        masksweep.load_model("m")
    for source, evaluation in (("m", None), ("s", "agree,side=3")):
        defended = masksweep.load_model(source, evaluation=evaluation, trust_code=True).defended
        assert defended(chunk.images).tolist() == rows["defended"].tolist()
        assert [one.certified for one in defended.certify(chunk.images, chunk.labels)] == rows["certified"].tolist()
    assert DEFENCES.find("agree") is edited

    other_patch = command("save-model", "s", "--evaluation", "agree,side=3", "--patch", "7px", "-o", "n")
    assert "NOT certified" in other_patch.text
    assert masksweep.load_model("n", trust_code=True).defended.patch == "7px"


@pytest.mark.heavy
def test_a_folder_cannot_pass_its_own_code_off_as_the_users(finished, here):
    command("save-model", "s", "--evaluation", "agree,side=3", "-o", "theirs")
    config = json.loads((here / "theirs/config.json").read_text())
    record = config["defence_code"]
    as_original = {"plugin": {"theirs/code/agree.py": record["plugin"]["agree.py"]}}
    as_import = {"class": {"module": "theirs.code.agree", "name": "Agree"}}
    for forged, message in ((as_original, "has changed or is missing"), (as_import, "no record of the code")):
        (here / "theirs/config.json").write_text(json.dumps(config | {"defence_code": record | forged}))
        with pytest.raises(masksweep.InputError, match=message):
            masksweep.load_model("theirs")


@pytest.mark.heavy
def test_the_audit_breaks_an_unsound_rule_and_its_certificate_is_withheld(finished, here):
    (here / "vote.py").write_text(VOTE)
    attack = {"kind": "attack", "defence": "vote", "patch": "8px"}
    (state,) = run_here(**SWEEP | {"plugins": ["vote.py"], "evaluations": ["vote", attack]}).states
    assert state.status == "failed"
    assert re.search(r"AUDIT FAILED: certified image .* with a patch at .* vote is unsound", state.cause)
    evidence = np.load(next(here.glob("results/failures/*/broken.npz")))
    saved = masksweep.load_model("s")
    assert saved.config["certified_accuracy"] is None

    chunk = evaluation_images()
    row = chunk.keys.index(re.search(r"certified image (\S+)", state.cause)[1])
    clean, broken = chunk.images[row : row + 1], torch.from_numpy(evidence["input"])[None]
    vote = masksweep.DefendedModel(saved.model, "8px", defence="vote")
    assert vote.certify(clean, chunk.labels[row : row + 1])[0].certified
    assert vote(broken).item() != chunk.labels[row]
    top, left = evidence["corner"]
    broken[..., top : top + 8, left : left + 8] = clean[..., top : top + 8, left : left + 8]
    assert torch.equal(broken, clean)

    without_attack = SWEEP | {"plugins": ["vote.py"], "evaluations": ["vote"]}
    with without_ray():
        again = command("run", write_sweep(**without_attack))
    assert (again.code, "until its code is changed" in " ".join(again.text.split())) == (1, True)
    assert not len(masksweep.results("s"))
    assert "AUDIT FAILED" in command("save-model", "s", "--evaluation", "vote", "-o", "m").text
    (here / "vote.py").write_text(VOTE.replace(".all(1)", ".all(1) & False"))
    assert run_here(**without_attack).states[0].status == "done"


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["saved on Windows", "in a module"])
def test_mlflows_model_has_the_defence(here, layout):
    Path("my rules").mkdir()
    if layout == "in a module":
        Path("my rules/p-1.py").write_text("import rules")
        Path("rules.py").write_text(AGREE)
    else:
        Path("my rules/p-1.py").write_text(AGREE, "utf-8-sig", newline="\r\n")
    opened = run_here(plugins=["my rules/p-1.py"], strategies=None, evaluations=[{"kind": "agree", "side": 2}])
    mirror = sync_sweep(opened, Tracking())
    (logged,) = mirror.client.search_logged_models([run.experiment_id for run in mirror.client.search_experiments()])
    model = mlflow.pyfunc.load_model(logged.artifact_location)
    assert model.get_raw_model().config["defence"] == {"defence": "agree", "patch": "5px", "side": 2, "fill": "mean"}
    pixels = evaluation_images().decoded.pixels.permute(0, 2, 3, 1).numpy()
    assert set(model.predict(pixels)) <= {*range(10), masksweep.ALERT}


def test_ids_follow_the_defences_code_and_settings_however_they_are_written(here):
    def ids(*evaluations):
        return step_ids(plan_of(plugins=["agree.py"], strategies=None, evaluations=list(evaluations)))

    (here / "agree.py").write_text(AGREE)
    nested = ids("agree", {"kind": "attack", "defence": {"kind": "agree", "side": [2, 3]}}, "certify")
    assert nested == ids("Agree", {"kind": "attack", "defence": "agree", "side": [2, 3]}, "certify")
    assert len(set(nested)) == 4
    assert ids({"kind": "attack", "masks": 3}) == ids({"kind": "attack", "defence": {"kind": "certify", "masks": 3}})
    (here / "agree.py").write_text(AGREE + "# edited\n")
    edited = ids("agree", {"kind": "attack", "defence": {"kind": "agree", "side": [2, 3]}}, "certify")
    assert [old == new for old, new in zip(nested, edited, strict=True)] == [False, False, False, True]


def test_a_rule_that_changes_its_boxes_changes_nobody_elses(here):
    before = covering_set((32, 32), (5, 5), 3).boxes.copy()
    in_place = "boxes[:, None]; boxes[..., 2:] -= 1"
    (here / "agree.py").write_text(AGREE.replace("boxes[:, None]", in_place))
    plan_of(plugins=["agree.py"], evaluations=["agree"])
    assert (covering_set((32, 32), (5, 5), 3).boxes == before).all()


def test_settings_of_any_type_reach_the_results_unchanged(here):
    settings = "side: Literal[2, 3] = 3\n    weight: int | float = 0.5\n    sides: list[int] = [3, 5]"
    (here / "agree.py").write_text("from typing import Literal\n" + AGREE.replace("side: int = 3", settings))
    evaluations = [{"kind": "agree", "side": 2, "sides": [[1, 2], [4]]}, {"kind": "attack", "defence": "agree"}]
    evaluations[1] |= {"steps": 1, "tries": 1}
    run_here(plugins=["agree.py"], strategies=None, evaluations=evaluations)
    found = masksweep.results("s")[["side", "weight", "sides"]].drop_duplicates().values.tolist()
    assert found == [[2, 0.5, "[1, 2]"], [2, 0.5, "[4]"], [3, 0.5, "[3, 5]"]]
    assert set(masksweep.rows("s", "agree")["sides"]) == {"[1, 2]", "[4]"}
    write_quick_report("out")


def test_it_is_planned_previewed_and_tuned_by(here):
    (here / "agree.py").write_text(AGREE)
    sweep = {"plugins": ["agree.py"], "evaluations": [{"kind": "attack", "defence": "agree", "side": 4}, "agree"]}
    step = plan_of(**sweep).cells[0].evaluations[1]
    assert step.passes == 12 * (1 + 9)
    assert pickle.loads(pickle.dumps(step.evaluation)) == step.evaluation
    assert command("preview", "s.yaml").code == command("plan", "s.yaml", "--measure").code == 0
    tuned = plan_of(**sweep, datasets=[{"name": "digits", "holdout": 0.1}], tune={}, train={"lr": [0.1, 0.2]})
    assert tuned.cells[0].validator.scored_by == "agree/5px/side 4/certified_accuracy"


@pytest.mark.parametrize(
    ("old", "new", "evaluation", "message"),
    [
        ('promise = "right or an alert"', "", "agree", "must set promise = 'right' or 'right or an alert'"),
        ("def certify", "def verify", "agree", "Agree must define certify"),
        ("side: int = 3", "patch: int = 3", "agree", "views.patch"),
        ("side: int = 3", "side: int = 3\n    patches: int = 2", "agree", "cannot have a setting called 'patches'"),
        ("side: int = 3", "side: int = 3\n    levels: int = 2", "agree", "cannot define 'levels'"),
        ("side: int = 3", "side: int = 3\n    colour: str = 'red'", "agree", "cannot define 'colour'"),
        ("def labels", "def build", "agree", "cannot define 'build'"),
        ("side: int = 3", "side: int = 0", "agree", "views.mask_set needs from 1 to 32"),
        ('kind = "agree"', 'kind = "shuffle"', "shuffle", "'shuffle' is a built-in evaluation"),
        ('kind = "agree"', 'kind = "detect"', "detect", "'detect' is a built-in defence"),
        (".boxes[:, None]", ".boxes", "agree", "For one mask per view, pass boxes[:, None]"),
        (".boxes[:, None]", ".boxes[:, None] / 2", "agree", "whole pixels"),
        (".boxes[:, None]", ".bxes", "agree", "failed at agree.py:15: AttributeError"),
        ("labels[:, None]).all(1)", "labels[:, None]).mean(1)", "agree", "must return one bool per image"),
        ("top[:, 0], masksweep", "top[:, 0] + 10, masksweep", "agree", "returned the label 10"),
        ("", "", {"kind": "agree", "sides": 3}, "unknown key 'sides'. Did you mean 'side'?"),
        ("", "", {"kind": "agree", "side": "many"}, "side: it should be a valid integer"),
        ("", "", {"kind": "agree", "precision": "mixed"}, "precision cannot be 'mixed'"),
        ("", "", {"kind": "agree", "defence": "certify"}, "agree is itself a defence"),
        ("", "", {"kind": "attack", "defence": "agre"}, "unknown defence 'agre'. Did you mean 'agree'?"),
        ("", "", {"kind": "attack", "defence": {"side": 3}}, "a defence needs a kind"),
        ("", "", {"kind": "attack", "side": 3}, "side is a setting of defence: agree, not of certify"),
        ("", "", {"kind": "attack", "defence": {"kind": "agree", "side": 3}, "side": 4}, "given both"),
        ("", "", {"kind": "attack", "defence": {"kind": "agree", "fill": "black"}}, "beside defence, not under it"),
        ("side: int = 3", "side: int = 3\n    steps: int = 2", {"kind": "attack", "defence": "agree"}, "Rename"),
    ],
)
def test_mistakes_are_refused_while_planning(here, old, new, evaluation, message):
    (here / "agree.py").write_text(AGREE.replace(old, new) if old else AGREE)
    refused = command("plan", write_sweep(plugins=["agree.py"], evaluations=[evaluation]))
    assert refused.code == 2
    assert message in " ".join(refused.text.split())
    assert "Traceback" not in refused.text

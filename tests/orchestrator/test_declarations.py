"""Tests that tables and figures follow what an evaluation declares."""

import json
import re

import pytest

from tasks.core.registry import EVALUATIONS
from tasks.evaluations.declarations import ACCURACY, Declarations
from tests.helpers import command, plan_of, run_here, write_sweep
from tests.quick_report import write_quick_report

MEASURES = """
import masksweep

@masksweep.register
class Ink(masksweep.Evaluation):
    kind = "ink"
    gain: int = 1

    @classmethod
    def declarations(cls):
        metrics = {"ink": masksweep.Metric("ink used", "ml", better="lower")}
        return masksweep.Declarations(metrics, axes={"gain": masksweep.Axis("Gain")})

    def run(self, chunk, prepared):
        return masksweep.Outcome({"ink": [250.0 * self.gain] * len(chunk)})

    def metrics(self, rows):
        return {"undeclared": rows["ink"] / 1000, "ink": rows["ink"]}
"""


@pytest.mark.heavy
def test_a_plug_ins_metrics_are_shown_as_it_declares_them_even_once_it_has_gone(here, capsys, monkeypatch):
    (here / "p.py").write_text(MEASURES)
    run_here(plugins=["p.py"], strategies=["pretrained", "rand"], evaluations=[{"kind": "ink", "gain": [1, 2]}])
    assert re.search(r"ink/gain 2 +0.5 +500 ml", capsys.readouterr().out)
    (here / "p.py").unlink()
    monkeypatch.delitem(EVALUATIONS._classes, "ink")
    write_quick_report("out")
    assert EVALUATIONS.get("ink") is None
    table = (here / "out/tables/ink-ink.md").read_text()
    assert "Ink used (ml)" in table
    assert "| 250 | 500 |" in table
    assert "%)" not in table.splitlines()[0]
    assert "| 0.2500 | 0.5000 |" in (here / "out/tables/ink-undeclared.md").read_text()
    assert re.search("Ink used .* against gain", (here / "out/index.html").read_text())


@pytest.mark.heavy
def test_a_map_without_declarations_gives_the_same_tables(here):
    run_here(evaluations=[{"kind": "certify", "masks": [2, 3]}, {"kind": "feature_drop", "site": [1, 2], "drop": 0.5}])
    write_quick_report("new")
    path = here / "results/sweeps/s/sweep.json"
    saved = json.loads(path.read_text())
    del saved["declarations"]
    for step in saved["cells"][0]["evaluations"]:
        del step["parts"], step["defence"]
    path.write_text(json.dumps(saved))
    write_quick_report("old")
    assert (here / "old/index.html").read_text() == (here / "new/index.html").read_text()
    assert "3x3 masks. Certified accuracy" in command("save-model", "s", "-o", "model").text


@pytest.mark.parametrize(
    ("valid", "wrong", "named"),
    [('"lower"', '"low"', "metrics.ink.better is 'low'"), ('masksweep.Axis("Gain")', '"Gain"', "axes.gain is 'Gain'")],
)
def test_a_mistake_in_a_declaration_is_refused_before_anything_runs(here, valid, wrong, named):
    (here / "p.py").write_text(MEASURES.replace(valid, wrong))
    refused = command("run", write_sweep(plugins=["p.py"], evaluations=["ink"]))
    assert refused.code == 2
    assert named in refused.text
    assert "ink of tiny" in refused.text
    assert not (here / "results").exists()


UNDECLARED = """
import masksweep

@masksweep.register
class Fade(masksweep.Evaluation):
    kind = "fade"
    drop: float = 0.5

    def title(self):
        return f"slowly/{self.drop:.0%}"

@masksweep.register
class Mine(masksweep.Evaluation):
    kind = "mine"
    patch: str = "5x5px"
    masks: int = 3
    fill: str = "mean"
"""


def test_nothing_is_guessed_from_the_names_of_a_plug_ins_settings(here):
    (here / "p.py").write_text(UNDECLARED)
    fade, mine = plan_of(plugins=["p.py"], evaluations=["fade", "mine"]).cells[0].evaluations
    assert fade.label == "fade/slowly/50%"
    for step in (fade, mine):
        assert step.record().defence is None
        assert step.evaluation.declarations() == Declarations(metrics={"accuracy": ACCURACY})


@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("patch_drop", ["drop"]),
        ("pixel_drop", ["drop"]),
        ("salient_drop", ["drop"]),
        ("feature_drop", ["site", "drop"]),
        ("attention", ["site", "drop"]),
    ],
)
def test_the_built_in_drops_declare_their_axes(kind, axes):
    assert list(EVALUATIONS.find(kind).declarations().axes) == axes

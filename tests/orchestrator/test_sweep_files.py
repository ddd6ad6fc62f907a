"""Reading and checking sweep files, and the step ids that follow from them."""

import json
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import masksweep
from orchestrator.planner import make_plan
from orchestrator.sweep.document import Document, shipped_sweeps
from orchestrator.sweep.grid import expand
from orchestrator.sweep.schema import json_schema
from tasks.core.errors import InputError
from tasks.core.settings import Settings, added_later
from tests.helpers import CNN, ROOT, SWEEP, TINY, command, plan_of, step_ids, write_folders, write_sweep

TEXT = """\
datasets: [digits]
models:
  - name: tiny
    arch: vit_tiny_patch16_224
    weights: random
    image_size: 32
    args: {patch_size: 8, embed_dim: 16, depth: 1, num_heads: 2}
strategies: [greedy_3x3]
patch: 3%
train: {lr: 1e-3}
evaluations:
  - {kind: certify, masks: 3}
"""


def ids(content, *overrides):
    """Write a sweep file, and return the ids of the steps that it plans."""
    Path("s.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return step_ids(make_plan(expand(Document.read("s.yaml", overrides))))


def test_example_ids_are_pinned(here):
    """If this fails, every store's finished steps would be redone."""
    assert [step[:16] for step in ids(TEXT)] == ["5507ef25285ff97e", "29554834b3f7b08b"]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("1e-3", "0.001"),
        TEXT.replace("train: {lr: 1e-3}\n", ""),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("[digits]", "Digits")
        .replace("[greedy_3x3]", "Greedy-3x3")
        .replace("3%", "3 %")
        .replace("masks: 3", "masks: 3x3"),
        TEXT.replace("3%", "6px").replace("name: tiny", "name: off") + "name: off\nresources: {replicas: 3}\n",
        "x-base: &base {lr: 1e-3, epochs: 1}\n" + TEXT.replace("{lr: 1e-3}", "{<<: *base, epochs: 10, optimizer: SGD}"),
    ],
)
def test_the_same_sweep_however_it_is_written(here, content):
    assert ids(content) == ids(TEXT)


BOMB = "".join(f"x-{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        (TEXT + "patch: 2%\n", 13, "'patch' is given twice"),
        (TEXT + "stratgies: []\n", 13, "Did you mean 'strategies'"),
        (TEXT.replace("lr:", "epoch:"), 10, "Did you mean 'epochs'"),
        (TEXT.replace("lr: 1e-3", "optimizer: adam"), 10, "Did you mean 'adamw'"),
        (TEXT.replace("1e-3", ".nan"), 10, "finite"),
        (TEXT.replace("1e-3", "[]"), 10, "empty"),
        (TEXT.replace("lr: 1e-3", "epochs: true"), 10, "not a number"),
        (TEXT.replace("[greedy_3x3]", "[gredy]"), 8, "Did you mean 'greedy'"),
        (TEXT.replace("[greedy_3x3]", "[rand, Rand]"), 8, "listed twice"),
        (TEXT.replace("[greedy_3x3]", "greedy").replace("3%", "24px"), 8, "exactly 3 and 6"),
        (TEXT.replace("digits", "cifar1"), 1, "Did you mean 'cifar10'"),
        (TEXT.replace("vit_tiny_patch16", "vit_tiny_pach16"), 3, "Did you mean 'vit_tiny_patch16_224'"),
        (TEXT.replace("depth", "dept"), 3, "Check args"),
        (TEXT.replace("    weights", "\tweights"), 5, "tab"),
        (TEXT.replace("3%", "0.03"), 9, "Did you mean '3%'"),
        (TEXT.replace("3%", "40px"), 8, "does not fit"),
        (TEXT.replace("masks: 3", "masks: 500"), 12, "1 to 32"),
        (TEXT + "  - {kind: patch_drop, drop: 120%}\n", 13, "0% to 100%"),
        (TEXT + "  - {kind: patch_drop, grid: 33}\n", 13, "1x1 to 32x32"),
        (TEXT + "  - {kind: feature_drop, site: 2}\n", 13, "from 1 to 1"),
        (TEXT + "  - {kind: attention, under: corner}\n", 13, "'corner' is required"),
        (TEXT + "exclude: [{model: tinny}]\n", 13, "Did you mean 'tiny'"),
        (TEXT + "name: ../up\n", 13, "not a path"),
        (TEXT + "plugins: [absent.py]\n", 13, "cannot read"),
        (TEXT + "name: !!python/name:os.system\n", 13, "not supported"),
        (TEXT.replace("[digits]", "[{name: d, path: '${NOT_SET_ANYWHERE}/x'}]"), 1, "NOT_SET_ANYWHERE is not set"),
        (TEXT.replace("[digits]", "[{name: d, path: nowhere}]"), 1, "does not exist"),
        ("", 1, "masksweep init"),
        ("a: " + "[" * 5000, 1, "nested"),
        ("a: &a [*a]", 1, "nested"),
        ("x-0: &a0 [1]\n" + BOMB, 1, "expands"),
        ("#" * 300_000, 1, "256 KiB"),
        (TEXT.replace("lr: 1e-3", f"epochs: {[*range(1, 99)]}") + f"seeds: {[*range(2000)]}", 1, "100,000 cells"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_refused_with_its_line(here, content, line, words):
    Path("s.yaml").write_text(content)
    result = command("run", "s.yaml")
    assert result.code == 2, result.text
    assert f"s.yaml:{line}:" in result.text, result.text
    assert words in result.text, result.text
    assert not (here / "results").exists()


def test_overrides(here):
    changed = ids(TEXT.replace("1e-3", "1e-4").replace("depth: 1", "depth: 2") + "seeds: [0, 1]")
    assert ids(TEXT, "train.lr=1e-4", "seeds=[0,1]", "models.tiny.args.depth=2") == changed
    for override in ("train.lr", "train.lr=fast", "models.3.arch=x", "patch=[1"):
        result = command("plan", "s.yaml", override)
        assert result.code == 2
        assert "argument" in result.text


def test_models_override_data_sets_key_by_key_and_lists_are_axes(here):
    data = [{"name": "digits", "train": {"lr": 0.2, "epochs": 2}, "patch": "3px"}]
    plan = plan_of(datasets=data, models=[TINY | {"train": {"lr": [0.3, 0.4]}}], strategies=["rand", "pretrained"])
    assert [cell.label for cell in plan.cells] == [
        "digits tiny rand lr=0.3",
        "digits tiny rand lr=0.4",
        "digits tiny pretrained",
    ]
    assert plan.cells[1].training.columns.items() >= {"lr": 0.4, "epochs": 2, "batch_size": 16, "patch_h": 3}.items()


@pytest.mark.parametrize(
    ("change", "strategy", "matters"),
    [
        *(
            (change, "greedy", True)
            for change in ({"lr": 0.1}, {"search": "frozen"}, {"fill": "black"}, {"precision": "mixed"})
        ),
        ({"patch": "4px"}, "rand", True),
        *(
            (change, "plain", False)
            for change in ({"search": "frozen"}, {"fill": "black"}, {"patch": "4px"}, {"batch_norm": "frozen"})
        ),
    ],
)
def test_ids_hold_the_settings_that_a_step_uses(here, change, strategy, matters):
    before, after = (set(step_ids(plan_of(strategies=strategy, train=train))) for train in ({}, change))
    assert before.isdisjoint(after) if matters else before == after


def test_extending_a_sweep_keeps_its_steps(here):
    before = set(step_ids(plan_of()))
    more = plan_of(models=[TINY, CNN], seeds=[0, 1], evaluations=[*SWEEP["evaluations"], "corner"])
    assert before < set(step_ids(more))
    assert len({cell.training.id for cell in more.cells}) == 4
    assert before.isdisjoint(step_ids(plan_of(models=[TINY | {"preprocess": {"mean": 0.1}}])))
    write_folders("a"), write_folders("b")
    assert step_ids(plan_of(datasets=[{"name": "a", "path": "a"}])) == step_ids(
        plan_of(datasets=[{"name": "b", "path": "b"}])
    )


def test_a_later_setting_stays_out_of_old_ids():
    class Later(Settings):
        smoothing: float = added_later(0.1, old=0.0, description="")

    assert (Later(smoothing=0).identity(), Later().identity()) == ({}, {"smoothing": 0.1})


@pytest.fixture(scope="module")
def validator():
    """A validator of sweep files, for a schema that is itself valid."""
    schema = json_schema()
    validator_class = jsonschema.validators.validator_for(schema)
    validator_class.check_schema(schema)
    return validator_class(schema)


@pytest.mark.parametrize("name", shipped_sweeps())
@pytest.mark.heavy
def test_each_shipped_sweep_plans_and_fits_the_schema(here, validator, name):
    validator.validate(YAML(typ="safe").load(shipped_sweeps()[name]))
    result = command("plan", name)
    errors = [line for line in result.text.splitlines() if line.startswith("Error")]
    assert f"\n{name}: " in result.text
    assert all("not exist" in line for line in errors)
    assert result.code == 2 * bool(errors)
    if name == "greedy-cutout-table-a1":
        assert "37 cells, 37 trainings" in result.text
        assert result.text.count(" training ") == 37
        assert all(
            f"dataset {data}: " in result.text for data in ("imagenet", "imagenette", "cifar10", "cifar100", "svhn")
        )


def test_the_published_schema_is_current_and_strict(validator):
    assert json.loads((ROOT / "docs/masksweep.schema.json").read_text()) == json_schema(), (
        "masksweep list --schema rewrites it"
    )
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(SWEEP | {"evaluations": [{"kind": "certify", "mask": 3}]})


@pytest.mark.parametrize("name", ["greedy-cutout-table-a1", "greedy-cutout-families"])
def test_the_greedy_cutout_sweeps_use_the_papers_batches(here, name):
    batches = {(cell.dataset.name == "imagenet", cell.recipe.batch_size) for cell in expand(Document.read(name)).cells}
    assert batches == {(True, 128), (False, 64)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name:\ndatasets: [digits]\nmodels: [m]", "s.yaml:1: name is empty"),
        ("datasets: []\nmodels: [resnet18]", "s.yaml:1: datasets is empty"),
        ("datasets:\u00a0[digits]\nmodels: [m]", "s.yaml:1: this line has a no-break"),
        ("datasets: [digits]\nmodels:\u00a0[m]\nseeds: 1", "s.yaml:2: this line has a no-break"),
        ("datasets: [digits]\nmodels: [m]\ntrain:\n\u00a0\u00a0lr: 1", "s.yaml:4: this line has a no-break"),
        ("datasets: [digits]\nmodels: [m]\ntrain: {augmentation: flip}", "Did you mean 'augment'"),
    ],
)
def test_messages_name_what_is_wrong(here, text, message):
    write_sweep().write_text(text)
    assert message in command("plan", "s.yaml").text
    with pytest.raises(InputError, match="one path or name.*pandas.concat"):
        masksweep.results(["s.yaml", "t.yaml"])

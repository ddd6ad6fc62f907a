"""Real weights on real images, against answers that were computed outside the project."""

import functools

import numpy as np
import pandas as pd
import pytest

from orchestrator.plan.loaded_cells import load_untrained
from orchestrator.planner import ready_plan
from orchestrator.sweep.document import Document
from orchestrator.sweep.grid import expand
from tasks.core.devices import best_device
from tasks.core.registry import EVALUATIONS, STRATEGIES
from tasks.evaluations.loaded_model import Chunk
from tasks.evaluations.tally import run_chunk
from tasks.training.base import Batch
from tests.helpers import write_sweep

pytestmark = pytest.mark.heavy

VIT, DINO, R18, R50 = "google/vit-base-patch16-224", "facebook/dinov2-small", "resnet18.a1_in1k", "resnet50.a1_in1k"
TIMMS_TRANSFORM = {"crop": 0.9, "resize": "short_side", "interpolation": "bicubic"}  # the ViT's references used it
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def load(shared, tmp_path_factory):
    """A function that loads a pretrained model with the 200 sample images, once for the whole file."""

    @functools.cache
    def load(model):
        data = [{"name": "imagenet", "path": shared / "data/imagenet-200"}]
        evaluation = "attention" if model == DINO else "certify"
        return load_cell(tmp_path_factory.mktemp("sweep"), data, model, evaluation)

    yield load
    load.cache_clear()


def load_cell(folder, data, model, evaluation):
    model = {"name": VIT, "preprocess": TIMMS_TRANSFORM} if model == VIT else model
    file = write_sweep(folder, datasets=data, models=[model], strategies=None, patch="3%", evaluations=[evaluation])
    return load_untrained(ready_plan(expand(Document.read(file)), print).cells[0], best_device())


def with_labels(expected, labels):
    """Return the expected answers for the images of these classes, which have one image each, or for all if None."""
    if labels is None:
        return expected
    chosen = expected[expected["label"].isin(labels)]
    assert len(chosen) == len(labels)
    return chosen


def chunk_of(loaded, images):
    """Return a chunk of these images, each given by its name or its position."""
    keys = loaded.images.keys.to_pylist()
    return Chunk(
        loaded,
        loaded.images.decode(np.array([keys.index(image) if isinstance(image, str) else image for image in images])),
    )


def rows_of(chunk, kind, prepared=None, **settings):
    """Run an evaluation on the chunk, and return its per-image rows."""
    (evaluation,) = EVALUATIONS.find(kind)(**settings).resolve(chunk.loaded.setup)
    return run_chunk(evaluation, chunk, prepared or {}).rows.to_pandas()


def accuracy(rows, column="prediction"):
    return 100 * (rows[column] == rows["label"]).mean()


@pytest.mark.parametrize(
    ("model", "masks", "labels"),
    [
        (R18, 3, [40, 60, 70, 140]),  # narrowly certified; misclassified; one wrong view; changed by the defence
        (R18, 6, [80]),  # certified
        (R50, 3, [0, 160]),  # one wrong view; certified
        (VIT, 3, [800]),  # changed by the defence
        *(pytest.param(*case, None, marks=slow) for case in [(R18, 3), (R18, 6), (R50, 3), (VIT, 3)]),
    ],
)
def test_certificates(shared, load, model, masks, labels):
    expected = pd.read_csv(shared / "expected/certify.csv").query("model == @model and masks_per_side == @masks")
    expected = with_labels(expected, labels)
    chunk = chunk_of(load(model), expected["image"])
    columns = ["image", "label", "undefended", "defended", "certified"]
    assert rows_of(chunk, "certify", masks=masks)[columns].values.tolist() == expected[columns].values.tolist()
    if labels is None or (model, masks) == (R18, 3):
        columns.append("wrong_views")
        exhaustive = rows_of(chunk, "certify", masks=masks, exhaustive=True)
        assert exhaustive[columns].values.tolist() == expected[columns].values.tolist()


@pytest.mark.parametrize("labels", [[195], pytest.param(None, marks=slow)])
def test_dropped_tokens(shared, load, labels):
    """The image of class 195 is certified with dropped tokens, but not with filled masks."""
    expected = with_labels(pd.read_csv(shared / "expected/token_drop.csv"), labels)
    chunk = chunk_of(load(VIT), expected["image"])
    for fill in ("mean", "drop"):
        rows = rows_of(chunk, "certify", masks=3, patch="32px", fill=fill)
        assert rows["certified"].tolist() == expected[f"certified_fill_{fill}"].tolist()


@pytest.mark.parametrize("every", [9, pytest.param(1, marks=slow)])
def test_searches(shared, load, every):
    expected = pd.read_csv(shared / "expected/search.csv")[::every]
    chunk = chunk_of(load(R18), expected["image"])
    batch = Batch(chunk.images, chunk.labels, (39, 39), chunk.loaded.scorer(), [], np.zeros((len(chunk), 0)))

    def boxes(side, name):
        return batch.mask_set(side).boxes[expected[[f"{name}_1", f"{name}_2"]].to_numpy()]

    assert (
        STRATEGIES.find("greedy")().choose(batch) == np.stack([boxes(3, "greedy_coarse"), boxes(6, "greedy_fine")], 1)
    ).all()
    for name in ("greedy_3x3", "grid_3x3"):
        assert (STRATEGIES.find(name)().choose(batch)[:, 0] == boxes(3, name)).all()


@pytest.mark.parametrize(
    ("model", "table", "sites"),
    [(R50, [95, 70, 26, 6, 82, 76], {1: 0, 5: 93}), (VIT, [87, 70, 34, 16, 78, 72], {1: 76})],
)
@slow
def test_the_occlusion_table(load, model, table, sites):
    chunk = chunk_of(load(model), range(0, 200, 2))
    conditions = [("patch_drop", {"drop": drop}) for drop in (0, 0.5, 0.8)]
    conditions += [("pixel_drop", {"drop": 0.5}), ("corner", {"corner": "top_left"}), ("shuffle", {"grid": 4})]
    conditions += [("feature_drop", {"drop": 0.5, "site": site}) for site in sites]
    ours = [round(accuracy(rows_of(chunk, kind, **settings))) for kind, settings in conditions]
    print(model, ours)
    assert ours[0] == table[0]
    assert ours == pytest.approx([*table, *sites.values()], abs=8)


@slow
def test_foreground_matters_more_than_background_of_the_same_area(shared, here):
    data = [{"name": "imagenet", "path": shared / "data/imagenet-200"}]
    chunk = chunk_of(load_cell(here, data, R18, {"kind": "salient_drop", "saliency": DINO}), range(0, 200, 2))
    settings = {"saliency": DINO, "head": "mean"}
    foreground = rows_of(chunk, "salient_drop", region="foreground", drop=0.9, **settings)
    background = rows_of(chunk, "salient_drop", region="background", drop=0.1, **settings)
    print([(accuracy(rows), rows["area_dropped"].mean()) for rows in (foreground, background)])
    assert foreground["area_dropped"].mean() < background["area_dropped"].mean() + 0.1
    assert accuracy(foreground) < accuracy(background) - 15


def test_late_attention_gathers_on_the_occupied_corner(load):
    chunk = chunk_of(load(DINO), range(0, 200, 50))
    for corner, area in (("top_left", np.s_[:9, :9]), ("bottom_right", np.s_[7:, 7:])):
        late = (
            run_chunk(EVALUATIONS.find("attention")(under="corner", corner=corner), chunk, {})
            .sums["attention"][-3:]
            .sum((0, 1))
        )
        print(corner, late[area].sum() / late.sum())
        assert late[area].sum() / late.sum() > 0.5  # the image fills a third of the canvas


@slow
def test_an_optimised_patch_beats_a_random_one_on_other_images(load):
    loaded, settings = load(R18), {"patch": "50px", "masks": 3, "steps": 150}
    prepared = EVALUATIONS.find("adversarial_patch")(**settings).resolve(loaded.setup)[0].prepare(loaded)
    rows = rows_of(chunk_of(loaded, range(200)), "adversarial_patch", prepared, **settings)
    ours = {column: accuracy(rows, column) for column in ("prediction", "random_patch", "defended")}
    print(ours)
    assert len(rows) == 100
    assert ours["prediction"] < min(ours["random_patch"], ours["defended"]) - 25


@slow
def test_a_bare_resnet_falls_to_a_patch_for_each_image(load):
    rows = rows_of(chunk_of(load(R18), range(0, 200, 4)), "attack", defence="none", patch="39px")
    assert accuracy(rows, "defended") > 70
    assert accuracy(rows, "attacked") <= 5


def assert_top_logits(chunk, expected):
    top, classes = chunk.loaded.scorer().logits(chunk.images).cpu().topk(2)
    assert classes[:, 0].tolist() == expected["prediction"].tolist()
    np.testing.assert_allclose(top[:, 0], expected["logit"], atol=0.005)
    np.testing.assert_allclose(top[:, 0] - top[:, 1], expected["margin"], atol=0.005)


@pytest.mark.parametrize("count", [8, pytest.param(40, marks=slow)])
def test_transformers_resnet(shared, load, count):
    expected = pd.read_csv(shared / "expected/transformers_resnet.csv")[:count]
    loaded = load("microsoft/resnet-50")
    names = [key.rpartition("/")[2] for key in loaded.images.keys.to_pylist()]
    chunk = chunk_of(loaded, map(names.index, expected["image"]))
    assert chunk.labels[:2].tolist() == [0, 25]
    assert_top_logits(chunk, expected)


@pytest.mark.parametrize("count", [8, pytest.param(40, marks=slow)])
def test_zero_shot_siglip(shared, here, count):
    expected = pd.read_csv(shared / "expected/zero_shot.csv")[:count]
    model = {"name": "siglip", "arch": "google/siglip-base-patch16-224", "zero_shot": "a photo of a {}."}
    loaded = load_cell(here, [{"name": "cifar", "path": shared / "data/cifar10-6k"}], model, "certify")
    chunk = chunk_of(loaded, expected["row"])
    assert chunk.labels.tolist() == expected["label"].tolist()
    assert_top_logits(chunk, expected)

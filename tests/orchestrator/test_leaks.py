"""No model is scored on an image that it, or a model that it started from, was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from orchestrator.store.parquet import parquet_bytes, parquet_table
from orchestrator.store.steps import Store
from tasks.core.errors import InputError
from tasks.data.data_info import inspect_dataset, inspect_for_tuning, with_test_split
from tasks.data.dataset import Dataset
from tasks.data.source import Index
from tasks.data.subsets import hold_out
from tests.helpers import command, plan_of, run_here, write_folders, write_image

QUICK = {"strategies": ["plain"], "evaluations": [{"kind": "certify", "masks": 1}]}
WHOLE, HELD = {"name": "d", "path": "d"}, {"name": "d", "path": "d", "holdout": "25%"}
DIGITS = {"name": "digits", "limit": {"train": 200, "eval": 100}}


def names(selection):
    return selection.index["image"].to_pylist()


@pytest.mark.parametrize("ending", ["png", "bmp"])
def test_a_holdout_keeps_copies_on_one_side_in_any_lossless_format(here, ending):
    for number in range(30):
        first = write_image(f"d/{'ab'[number % 2]}/{number}-0.png", number)
        for copy in (1, 2):
            Image.open(first).save(first.with_name(f"{number}-{copy}.{ending}"))
    data = inspect_dataset(Dataset(path="d", holdout="20%"))
    trained, held = ({name.partition("-")[0] for name in names(part)} for part in (data.train, data.eval))
    assert (len(trained), len(held), data.eval.count) == (24, 6, 18)
    assert not trained & held


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 2)), min_size=1, max_size=60), st.floats(0.05, 0.95))
def test_any_holdout_is_a_partition_that_parts_no_copies(images, share):
    hashes, labels = np.array(images).T
    rest, held = hold_out(Index([str(n) for n in range(len(images))], labels), share, hashes)
    assert sorted(map(int, [*rest.keys, *held.keys])) == list(range(len(images)))
    assert not {hashes[int(key)] for key in rest.keys} & {hashes[int(key)] for key in held.keys}


def test_test_images_that_copy_training_images_are_refused_or_left_out(here):
    write_folders("d", each=4)
    shutil.copy("d/train/cat/0.png", "d/val/dog/again.png")
    with pytest.raises(InputError, match=r"1 of the 9 evaluation images are copies of training images \(dog/again"):
        inspect_dataset(Dataset(path="d"))
    data = inspect_dataset(Dataset(path="d", on_copies="skip"))
    assert data.eval.count == 8
    assert data.notes == ["1 of the 9 evaluation images are copies of training images, and are left out"]


def test_a_winners_test_images_must_not_copy_the_holdout(here):
    write_folders("d", each=4)
    searched = inspect_for_tuning(dataset := Dataset(path="d", holdout="25%"), False)
    shutil.copy(Path("d/train", names(searched.eval)[0]), "d/val/dog/again.png")
    with pytest.raises(InputError, match="copies of training or holdout images"):
        with_test_split(dataset, searched, False)


def test_a_named_data_sets_few_copies_are_counted_with_its_results(here):
    write_folders("d", each=4)
    shutil.copy("d/train/cat/0.png", "d/val/cat/again.png")
    plan = plan_of(datasets=[{"name": "cifar10", "path": "d"}], **QUICK)
    assert "1 of the 9 evaluation images are copies of training images, and are kept" in plan.cells[0].notes()[0]


def child(parent, dataset, **changes):
    """Return the settings of a sweep that starts from the weights of the sweep `parent`."""
    return (
        QUICK
        | {"name": "child", "datasets": [dataset], "models": [{"name": "m", "weights": {"sweep": parent}}]}
        | changes
    )


@pytest.mark.parametrize(
    ("parents", "childs", "strategy"),
    [
        (WHOLE, HELD, "plain"),
        (HELD, WHOLE | {"split": "train"}, "pretrained"),
        (HELD, HELD | {"holdout": "50%"}, "plain"),
        (DIGITS, DIGITS | {"holdout": "10%"}, "pretrained"),
    ],
)
def test_a_child_is_not_scored_on_its_parents_training_images(here, parents, childs, strategy):
    write_folders("d", each=8)
    run_here(name="first", datasets=[parents], **QUICK)
    assert command("prune", "--yes").code == 0
    with pytest.raises(InputError, match=r"are copies of images that 'first: .*' or its own parents trained on"):
        plan_of(**child("first", childs, strategies=[strategy]))
    assert plan_of(**child("first", parents, strategies=[strategy])).cells


def test_the_parents_images_are_known_by_content_in_another_layout(here):
    write_folders("d", each=4)
    run_here(name="first", datasets=[WHOLE], **QUICK)
    files = [*sorted(Path("d/train").glob("*/0.png")), *sorted(Path("d/val").glob("*/*.png"))]
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    np.savez("other.npz", x_test=pixels, y_test=[file.parent.name for file in files])
    other = {"name": "other", "path": "other.npz"}
    with pytest.raises(InputError, match="2 of the 10 evaluation images are copies"):
        plan_of(**child("first", other, strategies=["pretrained"]))
    run_here(**child("first", other | {"on_copies": "skip"}, strategies=["pretrained"]))
    results = pq.read_table("results/sweeps/child/results.parquet")
    assert set(results["n"].to_pylist()) == {8}
    assert "are left out" in results["note"][0].as_py()


def as_the_first_release_left_it():
    """Remove what the first release did not store: the training images' hashes, and each sweep's inherited images."""
    shutil.rmtree("results/seen")
    files = Store("results").files
    for name in files.names("indexes"):
        index = parquet_table(files.read_sealed(f"indexes/{name}")).drop_columns(["file_hash", "pixel_hash"])
        files.write_sealed(f"indexes/{name}", parquet_bytes(index))
    for path in Path("results/sweeps").glob("*/sweep.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "inherited"}))


@pytest.mark.parametrize("older", [False, True])
def test_a_grandparents_images_count_too(here, older):
    write_folders("d", each=8)
    for number in range(8):
        write_image(f"e/{['train', 'val'][number // 4]}/{['cat', 'dog'][number % 2]}/{number}.png", 100 + number)
    run_here(name="first", datasets=[WHOLE], **QUICK)
    run_here(**child("first", {"name": "e", "path": "e"}, name="second"))
    if older:
        as_the_first_release_left_it()
    else:
        shutil.rmtree("results/sweeps/first")
    with pytest.raises(InputError, match="4 of the 4 evaluation images are copies"):
        plan_of(**child("second", HELD))
    assert plan_of(**child("second", WHOLE)).cells


def test_an_older_parents_images_are_recovered_or_recorded_without_training_again(here):
    first = QUICK | {"name": "first", "datasets": [DIGITS]}
    run_here(**first)
    as_the_first_release_left_it()
    with pytest.raises(InputError, match="are copies"):
        plan_of(**child("first", DIGITS | {"holdout": "50%"}))
    shutil.rmtree("results/indexes")
    with pytest.raises(InputError, match=r"does not say which images.*Run that sweep again"):
        plan_of(**child("first", DIGITS))
    stamps = {path: path.stat().st_mtime_ns for path in Path("results/steps").glob("*/*")}
    run_here(**first)
    assert {path: path.stat().st_mtime_ns for path in Path("results/steps").glob("*/*")} == stamps
    assert plan_of(**child("first", DIGITS)).cells


def test_large_copies_are_known_by_their_pixels(here):
    write_folders("d")
    Image.open(write_image("d/train/cat/big.png", 7, (300, 300))).save("d/val/cat/big.png", compress_level=1)
    with pytest.raises(InputError, match="1 of the 5 evaluation images are copies"):
        inspect_dataset(Dataset(path="d"))


def test_a_saved_folder_and_its_descendants_are_not_scored_on_its_training_images(here):
    write_folders("d", each=4)
    write_folders("other", ["more"])
    for number, path in enumerate(Path("other").rglob("*.png")):
        write_image(f"e/{('train', 'val')[number % 2]}/{path.parent.name}/{number}.png", 100 + number)
    run_here(datasets=[WHOLE], **QUICK)
    assert command("save-model", "s", "-o", "saved").code == 0
    saved = {"name": "m", "arch": "./saved"}
    with pytest.raises(InputError, match="copies of images that .*saved was trained on"):
        plan_of(datasets=[HELD], models=[saved], **QUICK)
    run_here(name="child", datasets=[{"name": "e", "path": "e"}], models=[saved], **QUICK)
    with pytest.raises(InputError, match="copies of images that .* or its own parents trained on"):
        plan_of(datasets=[HELD], models=[{"name": "m", "weights": {"sweep": "child"}}], **QUICK)

"""The same data set is read alike in every layout, and malformed variants of each layout are not misread."""

import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.core.errors import InputError
from tasks.data.data_info import inspect_dataset
from tasks.data.dataset import Dataset
from tasks.data.loader import Images
from tasks.data.prefetch import Workers
from tasks.data.preprocess import Preprocess
from tests.helpers import ROOT, command, lively, plan_of, write_folders, write_image, write_sweep
from tests.inputs import encoded, pixels, write

# Rows are (split, file name, class name, (colour, noise)).
LAYOUTS = {}


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def of_split(rows):
    return {split: [row for row in rows if row[0] == split] for split in ("train", "test")}.items()


def flat_images(folder, rows, in_splits=True):
    for split, file, _, image in rows:
        write(folder / (split if in_splits else "") / file, encoded(*image))


@layout
def class_folders(folder, rows):
    for split, file, name, image in rows:
        write(folder / split / name / file, encoded(*image))


@layout
def one_csv(folder, rows):
    flat_images(folder, rows)
    write(folder / "l.csv", "id;breed\n" + "".join(f"{file[:-4]};{name}\n" for _, file, name, _ in rows))
    return {"labels": str(folder / "l.csv")}


@layout
def split_column(folder, rows):
    flat_images(folder / "images", rows, in_splits=False)
    write(folder / "metadata.csv", "Set,file,Class\n" + "".join(f"{s.title()},images/{f},{n}\n" for s, f, n, _ in rows))


@layout
def json_lines(folder, rows):
    flat_images(folder, rows)
    for split, own in of_split(rows):
        lines = (json.dumps({"file_name": file, "text": "a photo", "label": name}) for _, file, name, _ in own)
        write(folder / split / "metadata.jsonl", "\n".join(lines))


@layout
def one_hot(folder, rows):
    flat_images(folder, rows)
    names = sorted({row[2] for row in rows}, reverse=True)
    for split, own in of_split(rows):
        lines = [["filename", *names], *([file, *(str(int(n == name)) for n in names)] for _, file, name, _ in own)]
        write(folder / split / "_classes.csv", "\n".join(map(", ".join, lines)))


def table_of(rows):
    return pa.table({"image": [{"bytes": encoded(*row[3])} for row in rows], "label": [row[2] for row in rows]})


@layout
def parquet(folder, rows):
    for split, own in of_split(rows):
        pq.write_table(table_of(own), folder / f"{split}.parquet", row_group_size=2)


@layout
def arrow(folder, rows):
    for split, own in of_split(rows):
        write(folder / split / "cache-0123abcd.arrow", "left by map()")
        with pa.ipc.new_stream(folder / split / "data-00000-of-00001.arrow", table_of(own).schema) as stream:
            stream.write_table(table_of(own), max_chunksize=2)


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))


@layout
def tar_shards(folder, rows):
    """The shards repeat their samples' names, and one keeps its labels in JSON."""
    for split, own in of_split(rows):
        for shard in (0, 1):
            members = []
            for number, (_, _, name, image) in reversed(list(enumerate(own[shard::2]))):
                label = (f"{number}.cls", f"{name}\n") if shard else (f"{number}.json", json.dumps({"label": name}))
                members += [(label[0], label[1].encode()), (f"{number}.png", encoded(*image))]
            write_tar(folder / f"set-{split}-{shard:04}.tar", members)


@layout
def npz(folder, rows):
    arrays = {f"x_{s}": np.stack([pixels(*row[3]) for row in own]).transpose(0, 3, 1, 2) for s, own in of_split(rows)}
    np.savez(folder / "set.npz", **arrays, **{f"y_{s}": [row[2] for row in own] for s, own in of_split(rows)})


def inspect(path, **more):
    return inspect_dataset(Dataset(path=str(path), **more))


def read_whole(folder, more, model):
    """Return the classes, each split's images as sorted (label, prediction, pixels), and the notes on copies."""
    dataset = Dataset(path=str(folder), on_copies="skip", **more)
    info, found = inspect_dataset(dataset), []
    for selection in (info.train, info.eval):
        images = Images(dataset, dataset.source(False), selection.split, selection.index, Preprocess(crop=1), (32, 32))
        decoded = images.decode(np.arange(selection.count))
        predictions = [int(model(images.preprocess.normalise(image[None])).argmax()) for image in decoded.pixels]
        contents = (image.numpy().tobytes() for image in decoded.pixels)
        found.append(sorted(zip(decoded.labels.tolist(), predictions, contents, strict=True)))
    return info.classes, found, [note.partition(" (")[0] for note in info.notes if "copies" in note]


NAME_SETS = [["Bengal", "beagle", "Zebra", "caf\u00e9 noir", "sea_lion", "10th"], ["0", "1", "2", "3"]]


@settings(max_examples=12)
@given(st.sampled_from(NAME_SETS), st.integers(2, 6), st.randoms(use_true_random=False))
def test_every_layout_gives_the_same_classes_labels_and_predictions(names, count, random):
    names = names[:count] if names[0] == "0" else random.sample(names, count)
    drawn = [("train", name) for name in names] + [("test", names[0])]
    drawn += [(random.choice(["train", "test"]), random.choice(names)) for _ in range(6)]
    rows = [(split, f"p{n}.png", name, (n % 4, n)) for n, (split, name) in enumerate(drawn)]
    originals = list(rows)
    rows.append(("test", "twin.png", *rows[0][2:]))
    random.shuffle(rows)
    results, model = {}, lively("test_resnet")
    for name, write_layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            results[name] = read_whole(folder, write_layout(Path(folder), rows) or {}, model)
    classes, (train, test), (note,) = results["class_folders"]
    assert [name for name in results if results[name] != results["class_folders"]] == []
    truth = [(classes.index(name), pixels(*image).transpose(2, 0, 1).tobytes()) for _, _, name, image in originals]
    assert classes == sorted(names)
    assert sorted((row[0], row[2]) for row in train + test) == sorted(truth)
    assert note == f"1 of the {len(test) + 1} evaluation images are copies of training images, and are left out"


FIXED = [
    (split, f"p{n}.png", ["Ant", "Bee", "Cow"][n % 3], (n % 3, n)) for n, split in enumerate(["train", "test"] * 4)
]


def ppm_fingerprints():
    """Return the fingerprints of several data sets of PPM files, whose bytes do not depend on Pillow's version."""
    found = {}
    for split, file, name, image in FIXED:
        content = b"P6 32 32 255\n" + pixels(*image).tobytes()
        for place in (f"folders/{split}/{name}", f"flat/{split}", f"beside/{split}/{name}"):
            write(Path(place, file.replace("png", "ppm")), content)
    write(Path("names.csv"), "".join(f"{file[:-4]},{name}\n" for _, file, name, _ in FIXED))
    write(Path("numbers.csv"), "image,label\n" + "".join(f"{file[:-4]},{k + 1}\n" for _, file, _, (k, _) in FIXED))
    write(Path("beside/test/metadata.csv"), "file,label\n" + "".join(f"{n}/{f[:-4]},{n}\n" for _, f, n, _ in FIXED))
    write(Path("beside/train/metadata.jsonl"), '{"file_name": "Ant/p0.ppm", "text": "an ant"}')
    write(Path("beside/images.tar"), "what it was unpacked from")
    for path, labels in (("folders", None), ("beside", None), ("flat", "names.csv"), ("flat", "numbers.csv")):
        info = inspect(path, labels=labels)
        found[labels or path] = [info.train.fingerprint[:16], info.eval.fingerprint[:16]]
    return found


def test_what_was_read_correctly_keeps_its_fingerprint(here):
    assert ppm_fingerprints() == json.loads((ROOT / "tests/fixtures/fingerprints.json").read_text())


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["images/a", "images/b"], r"try path: d/images\."),
        (["v2/a", "v2/b"], r"try path: d/v2\."),
        (["seg_train/a", "seg_train/b", "seg_test/a", "seg_test/b"], "try path: d/seg_test, or name the split folders"),
        (["day1/a", "day1/b", "day2/a", "day2/b"], r"a level down \(a, b\)"),
        (["train/images/a", "train/images/b", "val/images/a", "val/images/b"], "try path: d/val/images"),
        (["train_images", "test_images"], "or give labels:"),
        (["TrainData", "TestData"], "look like containers"),
        (["images", "masks"], "look like containers"),
        (["cat"], r"only one class \(cat\)"),
    ],
)
def test_a_path_at_the_wrong_level_is_refused(here, folders, message):
    for number, folder in enumerate(folders * 2):
        write_image(f"d/{folder}/{number}.png", number)
    with pytest.raises(InputError, match=message.replace("d/", "\\S*d/")):
        plan_of(datasets=[{"name": "d", "path": "d"}], strategies=None)


def test_a_folder_without_images_is_no_second_class(here):
    write_folders("d", ["JPEGs"], ["a", "b"])
    write(here / "d/notes/a.xml", "")
    with pytest.raises(InputError, match="try path: d/JPEGs"):
        inspect("d")
    assert inspect("d", class_order="alphabetical").classes == ["JPEGs", "notes"]


def test_a_numeric_class_order_does_not_vouch_for_containers(here):
    write_folders("d", ["images"], ["1", "2"])
    with pytest.raises(InputError, match="try path: d/images"):
        inspect("d", class_order="numeric")


def test_one_class_with_images_is_not_trained_on_and_is_noted_otherwise(here):
    write_folders("d", ["train", "val"], ["cat"])
    (here / "d/train/dog").mkdir()
    assert inspect("d").notes[0] == "all the evaluation images are of one class (cat)"
    with pytest.raises(InputError, match=r"only one class \(cat\)"):
        plan_of(datasets=[{"name": "d", "path": "d"}], strategies=["plain"])


def test_a_limit_below_the_classes_is_noted(here):
    sweep = write_sweep(datasets=[{"name": "digits", "limit": {"eval": 4}}])
    assert "limit.eval is 4, so some of the 10 classes have no image" in command("plan", sweep).text


@pytest.mark.parametrize(
    ("folders", "order", "numbers", "labels"),
    [
        (["a", "b", "c"], None, [2, 0], None),
        (["a", "b", "c"], "alphabetical", [2, 0], [2, 0]),
        (["a", "b", "c"], "alphabetical", [3, 1], [2, 0]),
        (["a", "b", "c"], "alphabetical", [2, 1], None),
        (["a", "b", "c"], "alphabetical", [4, 1], None),
        (["n01440764", "n03888257"], None, [701, 0], [1, 0]),
        (["n01440764", "n03888257"], None, [2, 1], None),  # as the ImageNet devkit counts
        (["n01443537", "n01484850", "n03888257"], None, [1, 2], None),
    ],
)
def test_numbered_labels_meet_named_folders_only_if_one_reading_fits(here, folders, order, numbers, labels):
    write_folders("d", ["train"], folders, each=1)
    files = [write_image(f"d/val/v{n}.png", 50 + n).name for n in range(len(numbers))]
    write(here / "val.txt", "".join(f"{file} {k}\n" for file, k in zip(files, numbers, strict=True)))
    if labels is None:
        with pytest.raises(InputError, match="Use the folders' names"):
            inspect("d", labels="val.txt", class_order=order)
    else:
        assert inspect("d", labels="val.txt", class_order=order).eval.index["label"].to_pylist() == labels


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (
            "_classes.csv",
            "filename,a,b\nx.png,1,1\ny.png,0,1\n",
            "csv:2: its one-hot columns give this image 2 classes",
        ),
        ("metadata.csv", "file_name,text\nx.png,a cat\ny.png,a dog\n", "has no column headed 'label'"),
        ("_classes.csv", "file,split\nx.png,val\ny.png,test\n", "csv:2: it gives the images no labels"),
        ("_classes.csv", "file,label,width\nx.png,,32\ny.png,,64\n", "csv:2: it gives the images no labels"),
        ("metadata.csv", "file_name,label\nx.png,cat\n", "has no row for y.png"),
        ("_classes.csv", "file,x,y\nx.png,4,7\ny.png,5,2\n", "cannot tell which column holds the labels"),
        ("_classes.csv", "#Image ID SPECIES\n#ID: 1:37 Class\nx 7 1\ny 9 2\n", "cannot tell which column holds"),
        ("metadata.jsonl", '{"file_name": "x.png", "label": 0}\n[1]\n', "jsonl:2: this line is not a JSON object"),
        ("metadata.jsonl", '{"f": "x.png", "label": 0}\n{"f": "y.png", "label": [0, 1]}', "2: y.png has no label"),
        ("metadata.csv", "file,label,split\nx.png,a,val\ny.png,b,\n", "csv:3: y.png must be in exactly one split"),
        ("metadata.csv", "file,label,split\nx.png,a,valid\ny.png,b,train\n", "puts y.png in 'train', but it lies in"),
    ],
)
def test_doubtful_label_files_are_refused(here, file, text, message):
    for name in "xy":
        write_image(f"d/val/{name}.png")
    write(here / "d/val" / file, text)
    with pytest.raises(InputError, match=message):
        inspect("d")


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("file,clutter,target,y\nx.png,0,0,1\ny.png,0,1,0\n", ["y", "target"]),
        ("# image,width,label\nx.png,32,b\ny.png,32,a\n", ["b", "a"]),
        ("file,label,split\nx.png,b,0\ny.png,a,fold1\n", ["b", "a"]),
    ],
)
def test_columns_that_look_like_others(here, text, classes):
    for name in "xy":
        write_image(f"d/val/{name}.png")
    write(here / "l.csv", text)
    info = inspect("d", labels="l.csv")
    assert [info.classes[label] for label in info.eval.index["label"].to_pylist()] == classes


def test_splits_of_unknown_names_are_offered(here):
    write(
        here / "l.csv",
        "file,label,partition\n" + "".join(f"{write_image(f'd/p{n}.png').name},c{n},{n}\n" for n in (0, 2)),
    )
    with pytest.raises(InputError, match="Choose one of 0, 2 with split:"):
        inspect("d", labels="l.csv")
    assert inspect("d", labels="l.csv", split=2).eval.index["image"].to_pylist() == ["p2.png"]


def test_a_stale_file_or_an_archive_does_not_disturb_the_images_beside_it(here):
    before = inspect(write_folders("d", ["val"], ["a", "b"])).eval
    write(here / "d/val/metadata.csv", "file_name,label\na/0.png,0\nb/1.png,1\n")
    assert inspect("d").eval == before
    rows = (f"{write_image(f'flat/v{n}.png').stem},n0144076{n % 2} 1 2 3 4\n" for n in range(4))
    write(here / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(rows))
    write_tar("flat/ILSVRC2012_img_val.tar", [("v0.png", b"")])
    assert inspect("flat").eval.count == 4


def test_a_label_file_wins_over_folders_that_are_not_its_classes(here):
    write_folders("d", ["val"], ["batch1", "batch2"])
    rows = (f"batch{batch}/{n}.png,{'ab'[n]}\n" for batch in (1, 2) for n in (0, 1))
    write(here / "d/val/metadata.csv", "file_name,label\n" + "".join(rows))
    assert (inspect("d").classes, inspect("d").eval.index["label"].to_pylist()) == (["a", "b"], [0, 1, 0, 1])


def test_tar_shards_that_cannot_be_trusted_are_named(here):
    samples = [(f"{k}.{ending}", body) for k in range(3) for ending, body in (("png", encoded(k)), ("cls", b"%d" % k))]
    for members, message in (
        (samples[:-1], "1 rows of split '' are labelled -1 or not"),
        (samples[::2], "unpack them"),
    ):
        write_tar("s.tar", members)
        with pytest.raises(InputError, match=message):
            inspect("s.tar")
    write_tar("s.tar", samples)
    (source := Dataset(path="s.tar").source(False)).digest("", ())
    whole = Path("s.tar").read_bytes()
    with tarfile.open("s.tar") as tar:
        between_members = tar.getmember("2.png").offset
    start, rest = whole[:between_members], whole[between_members:]
    for damaged in (start, start + rest[:600], start + b"?" + rest[1:], whole + whole):
        Path("s.tar").write_bytes(damaged)
        with pytest.raises(InputError, match="s.tar as a WebDataset shard"):
            inspect("s.tar")
    Path("s.tar").write_bytes(whole)
    with pytest.raises(InputError, match="has changed since"):
        source.open("", "0.png")
    os.rename("s.tar", "s.tar.gz")
    with pytest.raises(InputError, match="is compressed"):
        inspect(".")


@pytest.mark.parametrize("name", ["tar_shards", "arrow"])
def test_forked_readers_get_the_same_pixels(here, name):
    LAYOUTS[name](here, FIXED)
    dataset = Dataset(path=".")
    images = Images(dataset, dataset.source(False), "test", inspect(".").eval.index, Preprocess(), (32, 32))
    images.workers, batch = Workers(2, processes=True), np.arange(4)
    assert torch.equal(next(images.stream([batch], 4)).pixels, images.decode(batch).pixels)


@pytest.mark.parametrize(
    ("arrays", "outcome"),
    [
        ({"labels": [[0, 1], [1, 0]]}, [1, 0]),
        ({"labels": [2.0, 0.0], "images": np.zeros((2, 4, 4, 1), np.uint8)}, [2, 0]),
        ({"labels": [[1, 1], [1, 0]]}, "is not one-hot"),
        ({"labels": [0, -1]}, "whole numbers from 0"),
        ({"labels": np.array([{}, {}])}, "never unpickled"),
        ({"labels": [0, 1], "images": np.zeros((2, 4, 4))}, "must be uint8"),
        ({"labels": [0, 1, 1]}, "2 images but labels of shape"),
        ({"arr_1": [0, 1]}, "cannot tell the images and labels"),
    ],
)
def test_arrays_as_people_save_them(here, arrays, outcome):
    np.savez("a.npz", **{"images": np.zeros((2, 4, 4), np.uint8)} | arrays)
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            inspect("a.npz")
    else:
        assert inspect("a.npz").eval.index["label"].to_pylist() == outcome


def test_a_damaged_npz_is_named(here):
    np.savez_compressed("a.npz", images=np.zeros((2, 64, 64), np.uint8), labels=[0, 1])
    content = Path("a.npz").read_bytes()
    Path("a.npz").write_bytes(content[:60] + b"\xff" * 8 + content[68:])
    with pytest.raises(InputError, match="cannot read a.npz as npz: Error -3"):
        inspect("a.npz")

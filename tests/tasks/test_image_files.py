"""Awkward but real image files and shards are read as they were meant, or refused with the cause."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import masksweep
from tasks.core.errors import InputError
from tasks.data.data_info import inspect_dataset
from tasks.data.dataset import Dataset
from tests.checkpoint_inputs import evaluated, grey_reader, greys
from tests.helpers import run_here, write_folders, write_image
from tests.inputs import NAMES, encoded, images, listing, pixels, write
from tests.tasks.test_layouts import write_tar


def inspected(**settings):
    return inspect_dataset(Dataset(**{"path": "data"} | settings))


def refused(pattern, **settings):
    with pytest.raises(InputError, match=pattern):
        inspected(**settings)


def first_image(**settings):
    dataset, chosen = Dataset(**{"path": "data"} | settings), inspected(**settings).eval
    return np.asarray(dataset.source(False).read(chosen.split, chosen.index["image"][0].as_py(), dataset.decoding()))


def all_correct(case):
    run_here(**case["sweep"] | {"evaluations": [{"kind": "certify", "masks": 1}]})
    rows = masksweep.rows("s")
    return len(rows) == len(case["labels"]) and (rows["undefended"] == rows["label"]).all()


def table(rows=3, first=0, **columns):
    cells = [{"bytes": encoded(n % 3, first + n), "path": None} for n in range(rows)]
    return pa.table({"image": cells, "label": [n % 3 for n in range(rows)]} | columns)


def parquets(*names):
    Path("data").mkdir(exist_ok=True)
    for number, name in enumerate(names):
        pq.write_table(table(first=10 * number), f"data/{name}.parquet")


# Pixels


def on_its_side(path, upright):
    """Save an image as a phone does: rotated, with an EXIF tag that says how to rotate it back."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def test_photographs_are_turned_upright_by_default_and_only_then_is_the_fingerprint_new(here):
    write_folders("data", ["val"])
    assert inspected().eval.fingerprint == inspected(exif=False).eval.fingerprint
    on_its_side("data/val/cat/0.png", pixels(0)[:20])
    assert (first_image() == pixels(0)[:20]).all()
    assert first_image(exif=False).shape == (32, 20, 3)
    assert inspected().eval.fingerprint == inspected(exif=True).eval.fingerprint
    assert inspected().eval.fingerprint != inspected(exif=False).eval.fingerprint
    assert inspected(exif=False).notes == ["the EXIF rotations of 1 images are ignored"]


def test_twelve_bits_in_a_sixteen_bit_png(here):
    labels = greys(here, [480, 2000, 3520], np.uint16)
    refused("values from 480 to 3521.*white: 4095")
    assert all_correct(evaluated(here, labels, "", grey_reader(), white=4095))


def test_floating_point_images_need_their_white(here):
    greys(here, [0.25, 3, 7], np.float32, "tif")
    refused("floating-point pixels.*white:")
    assert (first_image(white=8.5) == 8).all()


def test_sixteen_full_bits_need_no_setting(here):
    greys(here, [257 * 30, 257 * 125, 257 * 220], np.uint16)
    assert (first_image() == 30).all()


def test_ink_in_the_alpha_channel(here):
    labels = images(here, "data/{c}/{i}.png")
    for number, (file, k) in enumerate(labels.items()):
        Image.new("RGBA", (32, 32), (0, 0, 0, [225, 130, 35][k] + number % 2)).save(f"data/{NAMES[k]}/{file}")
    refused("alpha channel.*background: white")
    assert all_correct(evaluated(here, labels, "", grey_reader(), background="white"))
    assert not first_image(background="ignore").any()


def test_small_is_judged_from_all_the_images(here):
    for number in range(12):
        write_image(f"data/{'ab'[number // 10]}/{number}.png", number, (32, 32))
    assert inspected().tiny
    write_image("data/b/99.png", 99, (200, 200))
    assert not inspected().tiny
    assert not inspected(limit=2).tiny


# Files that are left out


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("IMG_1.HEIC", struct.pack(">I", 24) + b"ftypheic", r"3 \.heic \(HEIC\).*Convert.*exclude: '\*\.heic'"),
        ("scan.dcm", bytes(128) + b"DICM", r"3 \.dcm \(DICOM\).*Convert them to PNG"),
        ("photograph", encoded(0), "3 without an ending"),
    ],
    ids=["heic", "dicom", "no ending"],
)
@pytest.mark.parametrize("alone", [False, True])
def test_unread_files_that_look_like_images_are_an_error(here, name, content, pattern, alone):
    for folder in NAMES:
        write(here / "data" / folder / name, content)
    if not alone:
        images(here, "data/{c}/{i}.jpg")
        assert inspected(exclude=name).eval.count == 6
    refused(pattern)


def test_other_files_are_counted_by_ending(here):
    for file, k in images(here, "data/{c}/{i}.png").items():
        write(here / "data" / NAMES[k] / f"{file}.xml", "<box/>")
    assert inspected().notes == ["files that are not images are left out: 6 .xml"]


def test_masks_beside_their_images(here):
    labels = images(here, "data/{c}/{i}.png")
    for file, k in labels.items():
        Image.new("1", (32, 32)).save(here / "data" / NAMES[k] / file.replace(".png", "_mask.png"))
    refused(r"look like masks.*exclude: '\*_mask.png'")
    assert all_correct(evaluated(here, labels, "", exclude="*_mask.png"))


def test_rows_of_images_that_are_not_there_are_an_error(here):
    write(here / "l.csv", "image,label\n" + listing(images(here, "data/{i}.png"), "{},{}\n"))
    Path("data/5.png").unlink()
    refused(r"l.csv:7: 1 rows name images that are not under", labels="l.csv")
    assert inspected(labels="l.csv", exclude="5.png").eval.count == 5


# Shards


def test_a_missing_shard_is_an_error(here):
    parquets("test-00000-of-00003", "test-00002-of-00003")
    refused("only 2 of its 3 shards")
    parquets("test-00000-of-00003", "test-00001-of-00003", "test-00002-of-00003")
    assert inspected().eval.count == 9


def test_a_gap_in_tar_shards_is_an_error(here):
    Path("data").mkdir()
    for shard in (0, 2):
        write_tar(f"data/test-{shard:06}.tar", [("a.png", encoded(0, shard)), ("a.cls", b"%d" % (shard // 2))])
    refused("lacks shard number 1")
    shutil.move("data/test-000002.tar", "data/test-000001.tar")
    assert inspected().eval.count == 2


@pytest.mark.parametrize("other", ["test_ood", "test-ood-00000-of-00001", "ood_test", "test2", "test_v2"])
def test_another_test_set_is_not_merged_into_the_test_split(here, other):
    parquets("train", "test", other)
    try:
        assert inspected().eval.count == 3
    except InputError as error:
        assert other == "test2"
        assert "not one series of shards" in str(error)


def test_the_image_column_is_chosen_by_its_name(here):
    Path("data").mkdir()
    edges = [{"bytes": encoded(3, n), "path": None} for n in range(3)]
    pq.write_table(table().add_column(0, "edges", [edges]), "data/test.parquet")
    assert (first_image() == pixels(0, 0)).all()
    pq.write_table(table().add_column(0, "edges", [edges]).rename_columns(["a", "b", "label"]), "data/test.parquet")
    refused("cannot tell which column")


def test_parquet_of_paths(here):
    Path("data").mkdir()
    pq.write_table(table(image=[{"bytes": None, "path": f"{n}.png"} for n in range(3)]), "data/test.parquet")
    refused("holds the paths of its images")


# Labels


def test_float_labels_in_parquet_are_indices(here):
    Path("data").mkdir()
    pq.write_table(table(12, label=[float(n) for n in range(12)]), "data/test.parquet")
    assert inspected().eval.index["label"].to_pylist() == list(range(12))
    pq.write_table(table(label=[0.0, 0.5, 1.0]), "data/test.parquet")
    refused("label 0.5, which is no class")


def test_several_labels_per_image(here):
    findings = ["ant", "bee", "cow", "ant|bee", "bee|cow", "ant|bee|cow"]
    rows = dict(zip(images(here, "data/{i}.png"), findings, strict=True))
    write(here / "l.csv", "image,label\n" + listing(rows, "{},{}\n"))
    refused("several labels", labels="l.csv")
    assert len(inspected(labels="l.csv", class_order=findings).classes) == 6


def test_class_order_as_a_word_or_a_list(here):
    images(here, "data/{c}/{i}.png", ["sign10", "Sign3", "sign2"], each=1)
    assert inspected(class_order="natural").classes == ["sign2", "Sign3", "sign10"]
    listed = inspected(class_order=["sign10", "sign2", "Sign3"]).eval.index.to_pydict()
    assert dict(zip(listed["image"], listed["label"], strict=True)) == {
        "sign10/0.png": 0,
        "sign2/2.png": 1,
        "Sign3/1.png": 2,
    }
    refused("class_order lacks the data's classes Sign3", class_order=["sign10", "sign2"])


def test_a_limit_is_noted(here):
    images(here, "data/{c}/{i}.png")
    assert inspected(limit=3).notes == ["only 3 of the 6 evaluation images, balanced by class, are used"]


@pytest.mark.parametrize("ending", ["tar.gz", "tar.part", "tgz"])
def test_a_shard_under_another_ending_is_not_passed_over(here, ending):
    Path("data").mkdir()
    write_tar("data/test-0000.tar", [(f"{k}.{end}", content) for k in (0, 1) for end, content in sample(k)])
    Path(f"data/test-0001.{ending}").touch()
    refused("compressed or unfinished")
    Path(f"data/test-0001.{ending}").rename(f"data/test-0000.{ending}")
    assert "files beside the shards that are not read: 1 ." in inspected().notes[0]


def sample(label):
    return [("png", encoded(label)), ("cls", b"%d" % label)]


def test_a_variant_of_the_test_set_in_its_folder_is_not_merged(here):
    parquets("data", "data_ood")
    Path("data/test").mkdir()
    for path in Path("data").glob("*.parquet"):
        path.rename(Path("data/test", path.name))
    refused("not one series of shards")

"""Reading image folders, labels files and Parquet, and downloading the built-in data sets."""

import functools
import hashlib
import http.server
import io
import json
import pickle
import shutil
import tarfile
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image
from sklearn.datasets import load_digits
from torchvision import datasets

from tasks.core import downloads
from tasks.core.atomic_files import replacing
from tasks.core.cached_tables import CachedTable
from tasks.core.errors import InputError, MissingInput
from tasks.core.registry import DATASETS
from tasks.data import parquet, source
from tasks.data.data_info import inspect_dataset
from tasks.data.dataset import Dataset
from tasks.data.decoding import Decoding
from tests.helpers import TINY, command, plan_of, run_here, write_folders, write_image, write_sweep


def inspect(path, **settings):
    return inspect_dataset(Dataset(path=str(path), **settings))


def labels(selection):
    return dict(zip(*selection.index.select(["image", "label"]).to_pydict().values(), strict=True))


def test_digits_are_scikit_learns():
    images, labels = DATASETS.find("digits")().source(False)._arrays("test")
    digits = load_digits()
    assert np.array_equal(np.rint(images / 255 * 16), digits.images[::5])
    assert np.array_equal(labels, digits.target[::5])


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half of the new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_or_unwritable_cache_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKSWEEP_CACHE", str(tmp_path))
    table = pa.table({"hash": [1, 2]})
    cache = CachedTable("scans", "name")
    assert cache.read() is None
    cache.write(table)
    assert cache.read() == table
    (tmp_path / "scans/name.parquet").write_bytes(b"damaged")
    assert cache.read() is None

    (tmp_path / "file").touch()
    unwritable = CachedTable("file", "name")
    unwritable.write(table)
    assert unwritable.read() is None


def test_digits_has_its_fixed_split():
    info = inspect_dataset(DATASETS.find("digits")())
    assert (info.train.count, info.eval.count, info.tiny) == (1437, 360, True)


def test_the_fingerprint_follows_content_alone(here):
    root = write_folders(here / "a", classes=("caf\u00e9 noir", "dog"))
    before = inspect(root)
    copy = shutil.copytree(root, here / "b")
    for junk in (".ipynb_checkpoints/x.png", "__MACOSX/dog/x.png", "dog/._0.png", "dog/.ipynb_checkpoints/0.png"):
        write_image(copy / "val" / junk)
    for junk in (".DS_Store", "README", "val/README.md", "val/dog/Thumbs.db"):
        (copy / junk).write_text("x")
    (copy / "val/caf\u00e9 noir").rename(copy / unicodedata.normalize("NFD", "val/caf\u00e9 noir"))
    assert inspect(copy).eval == before.eval
    assert inspect(copy).classes == before.classes
    seen = {before.eval.fingerprint}
    for change in (
        lambda: write_image(root / "val/dog/9.png", 98),
        lambda: write_image(root / "val/dog/0.png", 99),
        (root / "val/dog/1.png").unlink,
    ):
        change()
        seen.add(inspect(root).eval.fingerprint)
    assert len(seen) == 4
    assert inspect(root).train == before.train


@pytest.mark.parametrize("split", ["val", "Valid", "VALIDATION", "test", ""])
def test_split_names_links_and_inner_folders(here, split):
    write_image(here / "d" / split / "cat/inner/a b.png")
    write_image(here / "elsewhere/0.JPG")
    (here / "d" / split / "dog").symlink_to(here / "elsewhere")
    (here / "elsewhere/loop").symlink_to(here / "elsewhere")
    assert labels(inspect("d").eval) == {"cat/inner/a b.png": 0, "dog/0.JPG": 1}


def test_val_wins_over_test_and_a_missing_class_shifts_nothing(here):
    write_folders("d", ("train", "test"), ("ant", "bee", "cow"))
    write_image("d/val/cow/0.png", 99)
    assert labels(inspect("d").eval) == {"cow/0.png": 2}
    assert "not 'test'" in inspect("d").notes[0]
    assert inspect("d", split="TEST").eval.count == 6
    with pytest.raises(InputError, match="Did you mean 'test'"):
        inspect("d", split="tset")


def test_limit_and_holdout_are_balanced_and_apart(here):
    info = inspect(write_folders("d", ("train",), each=10), holdout="20%", limit={"train": 6})
    assert sorted(labels(info.eval).values()) == [0, 0, 1, 1]
    assert sorted(labels(info.train).values()) == [0, 0, 0, 1, 1, 1]
    assert not labels(inspect("d", holdout="20%").train).keys() & labels(info.eval).keys()
    with pytest.raises(InputError, match="holdout"):
        inspect("d")


@pytest.mark.parametrize(
    ("mode", "colour", "form", "rgb"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("P", (10, 200, 30), "PNG", (10, 200, 30)),
        ("RGBA", (10, 200, 30, 255), "PNG", (10, 200, 30)),
        ("I;16", 128 * 257, "PNG", (128, 128, 128)),
        ("RGB", (10, 200, 30), "WEBP", (10, 200, 30)),
    ],
)
def test_every_mode_becomes_the_correct_rgb(here, mode, colour, form, rgb):
    (here / "d/a").mkdir(parents=True)
    Image.new(mode, (8, 8), colour).save("d/a/x.JPEG", form)
    assert Dataset(path="d").source(False).read("", "a/x.JPEG").getpixel((3, 3)) == pytest.approx(rgb, abs=3)


def test_exif_is_an_option_and_pixels_are_limited(here, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image("d/a/x.png", size=(10, 20), exif=exif)
    reader = Dataset(path="d").source(False)
    assert [reader.read("", "a/x.png", Decoding(exif=turn)).size for turn in (False, True)] == [(20, 10), (10, 20)]
    monkeypatch.setattr(source, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="over the limit"):
        reader.read("", "a/x.png")


@pytest.mark.parametrize("kept", [0, 200])
def test_a_broken_image_is_named_or_counted(here, kept):
    for broken in write_folders("d", each=3).glob("*/dog/1.png"):
        broken.write_bytes(broken.read_bytes()[:kept])
    refused = command("run", write_sweep(datasets=[{"name": "d", "path": "d"}]))
    assert refused.code == 2
    assert "val/dog/1.png" in refused.text
    assert "on_corrupt: skip" in refused.text
    (state,) = run_here(datasets=[{"name": "d", "path": "d", "on_corrupt": "skip"}]).states
    assert [manifest.result["skipped"] for manifest in state.manifests.values()] == [1, 1]


def test_synsets_keep_their_imagenet_indices_only_under_that_head(here):
    write_folders("d", classes=("n01440764", "n03888257"))
    model = TINY | {"args": TINY["args"] | {"num_classes": 1000}}
    given, trained = plan_of(
        datasets=[{"name": "d", "path": "d"}], models=[model], strategies=["pretrained", "plain"]
    ).cells
    assert (given.setup.outputs, given.setup.class_outputs) == (1000, [0, 701])
    assert (trained.setup.outputs, trained.setup.class_outputs) == (2, None)


def test_imagenets_flat_val_folder(here):
    write_folders("d/ILSVRC/Data/CLS-LOC", ("train",), ("n01440764", "n01443537"))
    for number in (1, 2):
        write_image(f"d/ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_0000000{number}.JPEG", number)
    imagenet = DATASETS.find("imagenet")
    with pytest.raises(MissingInput, match="PATH/val/n01440764"):
        inspect_dataset(imagenet())
    with pytest.raises(InputError, match="LOC_val_solution.csv"):
        inspect_dataset(imagenet(path="d"))
    rows = (
        "ImageId,PredictionString\nILSVRC2012_val_00000002,n01440764 1 2 3 4 \nILSVRC2012_val_00000001,n01443537 1 "
        "2 3 4 n01443537 5 6 7 8\n"
    )
    (here / "d/LOC_val_solution.csv").write_text(rows)
    assert list(labels(inspect_dataset(imagenet(path="d")).eval).values()) == [1, 0]


CSV = "image,label\na.png,dog\nb.png,cat\nc.png,dog\n"


def flat(here, content):
    for number, name in enumerate("abc"):
        write_image(f"d/val/{name}.png", number)
    (here / "l.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return inspect("d", labels="l.csv")


@pytest.mark.parametrize(
    "content",
    [
        *(CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(CSV.replace(",", separator) for separator in (";", "\t", " , ", "|")),
        *(CSV.replace("\n", end) for end in ("\r\n", "\r", "\n,\n\n", ",,\n")),
        CSV.upper(),
        "My labels, 2024\n\n" + CSV,
        CSV.partition("\n")[2],
        "id,Label,file\n1,Dog,val\\a.png\n2,cat,./b.png\n3,dog,c\n",
        "a.png,1.0\nb.png,0\nc.png,01\n",
    ],
)
def test_labels_as_people_save_them(here, content):
    assert labels(flat(here, content).eval) == {"a.png": 1, "b.png": 0, "c.png": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("c.png,dog\n", ""), "no row for c.png"),
        (CSV.replace("c.png,dog", "c.png,dog."), "l.csv:4: 'dog.' and 'dog' look like one class"),
        (CSV + "a.png,cat\n", "l.csv:5: a.png is given two"),
        (CSV.replace("cat", ""), "l.csv:3: b.png has no label"),
        (CSV.replace("cat", "f\u00e9e").encode("cp1252"), "l.csv:3: this is not UTF-8"),
        ("a.png,1,x\nb.png,0,y\nc.png,1,z\n", "which column"),
    ],
)
def test_doubtful_labels_are_refused(here, content, message):
    with pytest.raises(InputError, match=message):
        flat(here, content)


def write_parquet(path, classes, first=0, names=("zebra", "ant")):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [
        {"bytes": write_image(path.parent / ".x", first + row).read_bytes(), "path": None}
        for row in range(len(classes))
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(
        pa.table({"img": images, "label": classes}).replace_schema_metadata(metadata), path, row_group_size=2
    )


def test_sharded_parquet_is_read_lazily_and_in_order(here, monkeypatch):
    monkeypatch.setattr(parquet, "WINDOW_BYTES", 12_000)
    for shard in (0, 1):
        write_parquet(here / f"d/data/train-0000{shard}-of-00002.parquet", [0, 1, 1, 0, 1], 5 * shard)
    write_parquet(here / "d/data/test-00000-of-00001.parquet", [-1, -1])
    with pytest.raises(InputError, match="labelled -1.*unlabelled test split"):
        inspect("d")
    info, reader = inspect("d", split="train"), Dataset(path="d").source(False)
    assert info.classes == ["zebra", "ant"]
    assert list(labels(info.eval).values()) == [0, 1, 1, 0, 1] * 2
    assert all(reader.open("train", str(row)) == write_image(".y", row).read_bytes() for row in range(10))
    assert len(reader._loaded_groups) <= 3
    assert len(set(reader.neighbourhoods("train", list(map(str, range(10))), np.random.default_rng(0)))) > 2


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A web server on loopback, which records its requests and can be told to fail or to cut its files short."""
    state = SimpleNamespace(folder=tmp_path / "served", hits=[], cut=False, faults=[])

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fault = state.faults.pop(0) if state.faults else None
            if fault == "silence":
                time.sleep(1)
            elif fault:
                self.send_error(fault)
            else:
                super().do_GET()

        def copyfile(self, file, output):
            if "Method" not in self.headers:  # torchvision first asks whether the address redirects
                state.hits.append(self.path)
            output.write(file.read(100 if state.cut else -1))

        def log_message(self, *args):
            pass

    state.folder.mkdir()
    monkeypatch.setattr(downloads, "FIRST_PAUSE", 0)
    monkeypatch.setenv("MASKSWEEP_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=state.folder)) as web:
        threading.Thread(target=web.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        state.url = f"http://127.0.0.1:{web.server_port}"
        yield state
        web.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def publish(name, server, patch):
    """Serve three images in a data set's real format, point torchvision at them, and return their labels and pixels."""
    folder, pixels = server.folder, np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)

    def archive(inner, file):
        with tarfile.open(folder / file, "w:gz") as tar:
            tar.add(folder / inner, inner)
        return f"{server.url}/{file}", md5(folder / file)

    if name == "svhn":
        for split in ("train", "test"):
            scipy.io.savemat(
                file := folder / f"{split}_32x32.mat", {"X": pixels.transpose(1, 2, 3, 0), "y": [[10], [1], [9]]}
            )
            patch.setitem(datasets.SVHN.split_list, split, [f"{server.url}/{file.name}", file.name, md5(file)])
        return [0, 1, 9], pixels
    if name == "imagenette":
        for split in ("train", "val"):
            for image, synset in zip(pixels, ("n01440764", "n02102040", "n02979186"), strict=True):
                (folder / "imagenette2" / split / synset).mkdir(parents=True)
                Image.fromarray(image).save(folder / "imagenette2" / split / synset / "a.JPEG", "PNG")
        patch.setitem(datasets.Imagenette._ARCHIVES, "full", archive("imagenette2", "imagenette2.tgz"))
        return [0, 1, 2], pixels
    cls, key = (datasets.CIFAR10, "labels") if name == "cifar10" else (datasets.CIFAR100, "fine_labels")
    (inner := folder / cls.base_folder).mkdir()
    for files in ("train_list", "test_list"):
        file = inner / getattr(cls, files)[0][0]
        file.write_bytes(pickle.dumps({"data": pixels.transpose(0, 3, 1, 2).reshape(3, -1), key: [2, 0, 1]}))
        patch.setattr(cls, files, [[file.name, md5(file)]])
    (meta := inner / cls.meta["filename"]).write_bytes(pickle.dumps({cls.meta["key"]: ["a", "b", "c"]}))
    patch.setitem(cls.meta, "md5", md5(meta))
    for attribute, value in zip(("url", "tgz_md5"), archive(cls.base_folder, cls.filename), strict=True):
        patch.setattr(cls, attribute, value)
    return [2, 0, 1], pixels


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn", "imagenette"])
def test_named_data_sets_download_once_and_whole(name, server, monkeypatch):
    truth, pixels = publish(name, server, monkeypatch)
    dataset = DATASETS.find(name)()
    with pytest.raises(MissingInput):
        inspect_dataset(dataset)
    assert not server.hits
    server.cut = True
    with pytest.raises(InputError, match="could not download"):
        inspect_dataset(dataset, download=True)
    server.cut, server.hits = False, []
    with ThreadPoolExecutor(8) as workers:
        info, *others = workers.map(lambda _: inspect_dataset(dataset, download=True), range(8))
    assert len(server.hits) == len(set(server.hits))
    assert all(other.eval == info.eval for other in others)
    assert list(labels(info.eval).values()) == truth
    assert info.train.count == 3
    assert (np.array([dataset.source(False).read(info.eval.split, key) for key in labels(info.eval)]) == pixels).all()
    assert inspect_dataset(type(dataset)(path=str(server.folder))).eval == info.eval
    assert dataset.default_patch == ("3%" if name == "imagenette" else "2.4%")


def test_a_download_is_tried_again_only_if_its_failure_may_pass(server, monkeypatch):
    monkeypatch.setattr(downloads, "SILENCE_SECONDS", 0.2)
    publish("cifar10", server, monkeypatch)
    server.faults = [404, 404]
    with pytest.raises(InputError, match="could not download.*404"):
        inspect_dataset(DATASETS.find("cifar10")(), download=True)
    assert server.faults == [404]
    server.faults = ["silence"] * downloads.TRIES
    with pytest.raises(InputError, match="could not download.*timed out"):
        inspect_dataset(DATASETS.find("cifar10")(), download=True)
    server.faults = [503, "silence"]
    assert inspect_dataset(DATASETS.find("cifar10")(), download=True).eval.count == 3


def test_weights_from_a_url(server, here):
    import torch

    buffer = io.BytesIO()
    torch.save(plan_of().cells[0].setup.model.build(10).state_dict(), buffer)
    (server.folder / "w.pth").write_bytes(buffer.getvalue())
    sweep = {"models": [TINY | {"weights": f"{server.url}/w.pth?token=hunter2"}], "strategies": None}
    assert plan_of(**sweep).missing[0].fetchable
    assert not server.hits
    server.cut = True
    with pytest.raises(InputError, match="could not download"):
        run_here(**sweep)
    server.cut = False
    assert run_here(**sweep).states[0].status == "done"
    assert not any(b"hunter2" in file.read_bytes() for file in (here / "results").rglob("*.json"))


def test_a_row_number_is_not_taken_for_a_file_name(here):
    for number in range(3):
        write_image(f"d/{number}.png")
    for text in (",image,label\n0,2.png,c\n1,0.png,a\n2,1.png,b\n", ",image,label\n0,2,c\n1,0,a\n2,1,b\n"):
        (here / "l.csv").write_text(text)
        assert labels(inspect("d", labels="l.csv").eval) == {"0.png": 0, "1.png": 1, "2.png": 2}
    (here / "l.csv").write_text("0,2\n1,0\n2,1\n")
    with pytest.raises(InputError, match="which column names the images"):
        inspect("d", labels="l.csv")


def test_parquet_splits_that_number_their_classes_apart(here):
    write_parquet(here / "d/train.parquet", [0, 1, 2], names=["cat", "dog", "fox"])
    write_parquet(here / "d/val.parquet", [0, 1], names=["dog", "fox"])
    write_parquet(here / "e/val.parquet", ["2", "10"], names=None)
    write_parquet(here / "f/val.parquet", [2, 0], names=["crane", "owl", "crane"])
    found = (inspect_dataset(Dataset(path=name), with_training=False) for name in "def")
    assert [list(labels(data.eval).values()) for data in found] == [[1, 2], [2, 10], [2, 0]]


def test_a_wrapper_folder_is_not_a_class(here):
    write_folders("d")
    write_image("d/test/unknown/0.png")
    assert inspect("d").classes == ["cat", "dog"]
    with pytest.raises(InputError, match="not the training split's classes"):
        inspect("d", split="test")


def test_numeric_class_order_makes_the_number_the_label(here):
    write_folders("d", ("val",), ("01", "10"), each=1)
    assert labels(inspect("d", class_order="numeric").eval) == {"01/0.png": 1, "10/0.png": 10}

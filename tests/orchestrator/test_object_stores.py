"""S3 and GCS servers on loopback, behind a proxy that refuses, delays or races their requests."""

import itertools
import re
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from moto.server import ThreadedMotoServer
from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

import masksweep
from orchestrator.store import outages
from orchestrator.store.files import Files
from orchestrator.store.steps import Store
from tasks.core import downloads
from tests.gcs import gcs_store
from tests.helpers import command, free_port, run_here, without_ray, write_sweep
from tests.proxy import proxy_to

_buckets = itertools.count()


@pytest.fixture(scope="module")
def s3_port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


def s3_at(address, bucket):
    return f"s3://key:secret@{bucket}/store?scheme=http&endpoint_override={address}&region=us-east-1"


@pytest.fixture
def s3(s3_port, here):
    with proxy_to(s3_port) as proxy:
        bucket = f"bucket{next(_buckets)}"
        proxy.location, proxy.direct = s3_at(proxy.address, bucket), s3_at(f"127.0.0.1:{s3_port}", bucket)
        Files(f"{proxy.direct}&allow_bucket_creation=true").fs.create_dir(bucket)
        yield proxy


@pytest.fixture
def gcs(here, monkeypatch):
    monkeypatch.setattr(downloads, "GCS_RETRY_SECONDS", 1)
    with gcs_store() as direct, proxy_to(int(re.search(r"1:(\d+)", direct)[1])) as proxy:
        proxy.direct, proxy.location = direct, re.sub(r"127.0.0.1:\d+", proxy.address, direct)
        yield proxy


@pytest.fixture
def arrow_tries_once(monkeypatch):
    """Make Arrow's S3 client report a failure at once, where it would first retry for six seconds."""

    def filesystem_at(location):
        filesystem, root = downloads.filesystem_at(location)
        if filesystem.type_name == "s3":
            options = dict(parse_qsl(urlsplit(location).query))
            once = AwsStandardS3RetryStrategy(max_attempts=1)
            filesystem = S3FileSystem(access_key="key", secret_key="secret", retry_strategy=once, **options)
        return filesystem, root

    monkeypatch.setattr("orchestrator.store.files.filesystem_at", filesystem_at)


def is_download(method, path):
    return method == "GET" and ("alt=media" in path or "/storage/" not in path)


def test_a_refused_manifest_stops_an_export(s3):
    step = run_here(location=s3.direct, strategies=None, seeds=[0, 1]).states[1].record.evaluations[0].id
    s3.meddle = lambda method, path: 403 if f"{step}/manifest.json" in path else None
    done = command("export", "s", "--store", s3.location, "-o", "r.csv")
    assert done.code == 2
    assert "ACCESS_DENIED" in done.text
    assert not Path("r.csv").exists()


def test_a_large_file_comes_in_one_request(s3):
    Files(s3.direct).write("weights", data := bytes(8 << 20))
    assert Files(s3.location).read("weights") == data
    assert [method for method, _ in s3.requests].count("GET") == 1


@pytest.mark.parametrize("kind", ["s3", "gcs"])
@pytest.mark.parametrize("new", [b"longer than before", b"less"])
def test_a_file_that_is_replaced_during_a_read_comes_whole(request, kind, new):
    proxy = request.getfixturevalue(kind)
    direct = Files(proxy.direct)
    direct.write_sealed("checkpoint", b"the old one")

    def replace_it(method, path):
        if is_download(method, path):
            proxy.meddle = lambda method, path: None
            direct.write_sealed("checkpoint", new)

    proxy.meddle = replace_it
    assert Files(proxy.location).read_sealed("checkpoint") == new


@pytest.mark.parametrize("kind", ["s3", "gcs"])
@pytest.mark.heavy
def test_a_busy_server_is_waited_for_as_long_as_was_asked(request, kind, monkeypatch):
    monkeypatch.setattr(outages, "LEAST_TRIES", 1)
    proxy, problems = request.getfixturevalue(kind), []
    request.getfixturevalue("arrow_tries_once")  # only after the bucket has been created
    Store(proxy.direct).create()

    def recover(problem):
        problems.append(problem)
        proxy.meddle = lambda method, path: None

    files = Store(proxy.location, outages.Patience(600, recover)).files
    proxy.meddle = lambda method, path: 503
    assert files.read("masksweep-store.json") == b'{"format": 1}'
    assert len(problems) == 1
    if kind == "gcs":
        proxy.meddle, files.patience = lambda method, path: 503, outages.Patience(0.1)
        with pytest.raises(masksweep.StoreError, match="Gave up after waiting"):
            files.write("x", b"")


def test_a_wrong_bucket_fails_at_once(s3):
    with without_ray():
        done = command("run", write_sweep(), "--store", s3_at(s3.address, "misspelt"))
    assert done.code == 2
    assert "NO_SUCH_BUCKET" in done.text
    assert "Waiting" not in done.text


@pytest.mark.heavy
def test_a_wrong_address_is_not_waited_for(here, arrow_tries_once):
    problems = []
    with pytest.raises(masksweep.StoreError, match="Fix that"):
        Store(s3_at(f"127.0.0.1:{free_port()}", "bucket"), outages.Patience(20, problems.append))
    assert not problems


def test_an_answer_that_arrow_takes_for_a_bad_value_is_a_store_error(gcs):
    Store(gcs.direct).create()
    store = Store(gcs.location)
    gcs.meddle = lambda method, path: 400
    with pytest.raises(masksweep.StoreError, match="INVALID_ARGUMENT"):
        store.manifest("a" * 64)

"""Inputs and outputs on a real S3 server, MinIO, and on an HTTP server; both on loopback."""

import io
import os
import secrets
import shutil
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mm_encoder_graphs import load_output
from mm_encoder_graphs.batch import pipeline, remote, rows, sources
from mm_encoder_graphs.batch.rows import ResultsWriter
from mm_encoder_graphs.batch.shard_job import Shard
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_is_result_of, assert_outputs, encode
from tests.support.servers import free_port, running
from tests.support.shards import assert_rows, png, read_rows, write_parquet, write_shard

USER, PASSWORD = "testing", "testing-only"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO: micromamba install -c conda-forge minio-server")
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", folder / "certs", folder / "data"]
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with running(command, settings, folder / "log") as server:
        while True:
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield port


@pytest.fixture(autouse=True)
def s3fs(monkeypatch):
    """Without keys, or with the user's own settings, the client would ask other hosts."""
    s3fs = pytest.importorskip("s3fs")  # not at the top, since the GPU job collects this file
    monkeypatch.setattr(pipeline, "_MAX_READERS", 1)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_CONFIG_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)  # an instance keeps its settings
    return s3fs


class Bucket:
    def __init__(self, s3fs):
        self.fs, self.name = s3fs.S3FileSystem(use_listings_cache=False), secrets.token_hex(8)
        self.fs.mkdir(self.name)
        self.url, self.out = f"s3://{self.name}", f"s3://{self.name}/out"

    def put(self, name, content):
        data = content.read_bytes() if isinstance(content, Path) else content
        self.fs.pipe_file(f"{self.name}/{name}", data)

    def get(self, name):
        return io.BytesIO(self.fs.cat_file(f"{self.name}/out/{name}"))

    def outputs(self):
        """Each object's time, once it is sure that no upload was left unfinished."""
        assert not self.fs.list_multipart_uploads(self.name)
        found = self.fs.find(self.out, detail=True).items()
        return {path.partition("/out/")[2]: info["LastModified"] for path, info in found}


@pytest.fixture
def bucket(port, monkeypatch, s3fs):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    return Bucket(s3fs)


def test_shards_go_from_a_bucket_to_a_bucket_and_resume(model, bucket, monkeypatch, capsys):
    bucket.put("in/a [1].parquet", write_shard(Path("a.parquet"), [0, 1]))
    bucket.put("in/sub/b?.tar", write_shard(Path("b.tar"), [2]))
    bucket.put("in/README.md", b"text")
    assert encode(model, f"{bucket.url}/in", out=bucket.out) == 0
    assert "3 encoded into s3://" in capsys.readouterr().out
    before = bucket.outputs()
    assert list(before) == ["a [1].encoded.parquet", "sub/b?.tar.encoded.parquet"]
    assert_rows(bucket.get("a [1].encoded.parquet"), [0, 1])
    assert_rows(bucket.get("sub/b?.tar.encoded.parquet"), [2])

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "rows", lambda _: pytest.fail("read"))
        for given in ("in/", "in/*", "in/**/*.tar", "in/a [1].parquet"):
            assert encode(model, f"{bucket.url}/{given}", out=f"{bucket.out}/") == 0
    assert encode(model, f"{bucket.url}/in", "--max-pixels=4000", out=bucket.out) == 1
    assert capsys.readouterr().err.count("holds the result of other settings") == 2
    assert bucket.outputs() == before

    bucket.put("in/sub/b?.tar", write_shard(Path("b.tar"), [3]))
    assert encode(model, f"{bucket.url}/in", out=bucket.out) == 0
    assert_rows(bucket.get("sub/b?.tar.encoded.parquet"), [3])
    assert not Path("s3:").exists()


def test_loose_files_go_from_a_bucket_to_a_bucket_and_resume(model, bucket, monkeypatch, capsys):
    monkeypatch.setattr(sources, "IN_MEMORY_BYTES", len(png(0)) + 100)
    bucket.put("a[1].png", png(0))
    bucket.put("large.png", png(1) + bytes(200))
    for summary in ("2 encoded", "2 already done"):  # the output lies inside the input
        assert encode(model, bucket.url, out=bucket.out) == 0
        assert summary in capsys.readouterr().out
    assert load_output(bucket.get("a[1].png.safetensors")).metadata["source"] == (
        f"{bucket.url}/a[1].png"
    )
    bucket.put("a[1].png", b"damaged")
    assert encode(model, bucket.url, out=bucket.out) == 1
    assert list(bucket.outputs()) == ["a[1].png.stale", "large.png.safetensors"]
    bucket.put("a[1].png", png(0))
    assert encode(model, bucket.url, out=bucket.out) == 0
    assert "2 already done" in capsys.readouterr().out
    assert list(bucket.outputs()) == ["a[1].png.safetensors", "large.png.safetensors"]
    for seed, name in enumerate(bucket.outputs()):
        assert_is_result_of(bucket.get(name), seed)


def test_local_paths_urls_and_lists_mix(model, bucket):
    bucket.put("data/a.tar", write_shard(Path("a.tar"), [0]))
    Path("list").write_text(f"{bucket.url}/data/a.tar\r\n{bucket.url}/gone.tar\r\n")
    assert encode(model, "--from-list", "list", Path("a.tar").absolute().as_uri()) == 1
    assert list(read_report(Path("out/failures.jsonl"))) == [f"{bucket.url}/gone.tar"]
    assert_rows(f"out/{bucket.name}/data/a.tar.encoded.parquet", [0])
    assert_rows("out/a.tar.encoded.parquet", [0])


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), ConnectionError("gone")])
def test_an_upload_shows_only_when_it_is_whole(model, s3fs, bucket, monkeypatch, fault):
    def stopping(writer, footer):
        assert len(bucket.fs.list_multipart_uploads(bucket.name)) == 1
        assert not bucket.fs.find(bucket.out)  # as a kill would leave it
        raise fault

    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", 5 << 20)
    monkeypatch.setattr(rows, "_ROW_GROUP_BYTES", 1)
    serialized = rows.RowEncoder._serialized
    padding = os.urandom(3 << 20)
    monkeypatch.setattr(rows.RowEncoder, "_serialized", lambda *a: serialized(*a) + padding)
    shard = write_shard(Path("a.tar"), range(4))
    with monkeypatch.context() as patch:
        patch.setattr(ResultsWriter, "finish", stopping)
        assert encode(model, shard, out=bucket.out) == (2 if isinstance(fault, OSError) else 130)
    assert not bucket.outputs()
    assert encode(model, shard, out=bucket.out) == 0
    for seed, row in zip(range(4), read_rows(bucket.get("a.tar.encoded.parquet")), strict=True):
        assert_is_result_of(row["result"].removesuffix(padding), seed)


@pytest.mark.parametrize(("other", "status"), [("a.tar", 0), ("other/a.tar", 1)])
def test_of_two_jobs_the_first_to_finish_gets_the_name(
    model, s3fs, bucket, monkeypatch, other, status
):
    write_shard(Path("a.tar"), [0])
    write_shard(Path("other/a.tar"), [1])
    statuses, commit, waiting = [], s3fs.S3File.commit, [other]

    def overtaken(file):  # at the last moment, when only the store can still refuse
        if file.key.endswith(".parquet") and waiting:
            statuses.append(encode(model, waiting.pop(), out=bucket.out))
        commit(file)

    monkeypatch.setattr(s3fs.S3File, "commit", overtaken)
    assert (encode(model, "a.tar", out=bucket.out), statuses) == (status, [0])
    assert list(bucket.outputs()) == ["a.tar.encoded.parquet"]
    assert_rows(bucket.get("a.tar.encoded.parquet"), [status])


def test_a_store_without_conditional_writes_is_written_plainly(model, s3fs, bucket, monkeypatch):
    def refusing(file):
        if "x" in file.mode:
            raise OSError("NotImplemented: If-None-Match")
        commit(file)

    commit = s3fs.S3File.commit
    monkeypatch.setattr(s3fs.S3File, "commit", refusing)
    assert encode(model, write_shard(Path("a.tar"), [0]), out=bucket.out) == 0
    assert list(bucket.outputs()) == ["a.tar.encoded.parquet"]


def test_an_outage_of_the_output_store_stops_the_job(model, s3fs, bucket, monkeypatch, capsys):
    def gone(fs, path, mode="rb", **options):
        if mode == "rb":
            raise Exception("no OSError, as botocore's are not")
        return open_file(fs, path, mode, **options)

    open_file = s3fs.S3FileSystem._open
    monkeypatch.setattr(s3fs.S3FileSystem, "_open", gone)
    for path in (write_shard(Path("a.tar"), [0]), write_image(Path("a.png"))):
        assert encode(model, path, out=bucket.out) == 2
        assert "error: cannot write to s3://" in capsys.readouterr().err


def test_mistakes_are_reported_before_the_model_is_loaded(model, bucket, monkeypatch, capsys):
    def message(*arguments, **options):
        assert encode("no-such-model", *arguments, **options) == 2
        return capsys.readouterr().err

    shard = write_shard(Path("a.tar"), [0])
    assert f"there are no files at {bucket.url}/*.tar" in message(f"{bucket.url}/*.tar")
    assert "bucket does not exist" in message(shard, out="s3://mistyped/out")
    assert not bucket.fs.exists("mistyped")
    assert "Protocol not known: s4" in message(shard, out="s4://a/out")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "cannot list s3://" in message(f"{bucket.url}/a.tar")
    assert "cannot write to s3://" in message(shard, out=bucket.out)


def test_without_s3fs_the_extra_is_named(model, monkeypatch, capsys):
    registry = sys.modules["fsspec.registry"]
    monkeypatch.delitem(registry._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert encode(model, "s3://bucket/a.tar") == 2
    assert "S3 needs the s3 extra" in capsys.readouterr().err


def test_another_file_system_of_fsspec(model):
    url = f"memory://{secrets.token_hex(8)}"
    fs, path = remote._file_system(url)
    fs.pipe_file(f"{path}/in/a.tar", write_shard(Path("a.tar"), [0]).read_bytes())
    for _ in range(2):
        assert encode(model, f"{url}/in", out=f"{url}/out") == 0
        assert fs.find(f"{path}/out") == [f"{path}/out/a.tar.encoded.parquet"]
    assert_rows(io.BytesIO(fs.cat_file(f"{path}/out/a.tar.encoded.parquet")), [0])


@contextmanager
def http_server(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_secrets_of_a_url_are_written_nowhere(model, capsys, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    write_image(Path("site/a.png"))
    write_parquet(Path("site/b.parquet"), {"image": [png(1), None]})
    with http_server("site") as host:
        urls = [f"http://me:SECRET@{host}/{n}?key=SECRET" for n in ("a.png", "b.parquet", "gone")]
        assert encode(model, urls[2]) == 2
        Path("list").write_text("\n".join(urls))
        assert encode(model, "--from-list", "list") == 1
    assert_outputs(Path("out"), {f"{host}/a.png": 0})
    assert_rows(f"out/{host}/b.encoded.parquet", [1, "empty"])
    assert "SECRET" not in "".join(capsys.readouterr())
    for path in Path("out").rglob("*"):
        assert b"SECRET" not in bytes(path) + (path.read_bytes() if path.is_file() else b"")

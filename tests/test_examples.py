"""The programs of examples/, against direct calls.

Their libraries are imported inside the tests, since the GPU job collects this file without them.
"""

import http.client
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder, load_output
from mm_encoder_graphs.engine import scheduler
from tests.support.media_files import write_image
from tests.support.models import assert_matches, stacked
from tests.support.servers import Server, free_port, running
from tests.support.submitting import SECONDS

EXAMPLES = Path(__file__).parents[1] / "examples"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
BODY_LIMIT = 32 * 2**20


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def encoder(model):
    with VisionEncoder.from_pretrained(model, "cpu") as encoder:
        yield encoder


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / "pictures" / f"{seed}.png" for seed in range(6)]
    return [write_image(path, seed, 64, 64 + 32 * seed) for seed, path in enumerate(paths)]


def command(example, *arguments):
    return [sys.executable, EXAMPLES / f"{example}.py", *map(str, arguments)]


def run(folder, example, *arguments):
    environment = os.environ | ON_THE_CPU | {"HF_DATASETS_CACHE": str(folder / "cache")}
    options = {"capture_output": True, "text": True, "timeout": 5 * SECONDS}
    return subprocess.run(command(example, *arguments), cwd=folder, env=environment, **options)


def run_here(monkeypatch, example, *arguments):
    """Runs the example in this process, which avoids the import time and lets patches apply."""
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")


def assert_encodes(out, encoder, picture):
    wanted = encoder.encode_images([picture])
    assert torch.equal(out.grid_thw, wanted.grid_thw)
    assert_matches(out, stacked(wanted))


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def post(port, body, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)) as connection:
        connection.request("POST", "/embed", body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def output_of(reply):
    status, body = reply
    assert status == 200, body
    with tempfile.NamedTemporaryFile() as saved:
        Path(saved.name).write_bytes(body)
        output = load_output(saved.name)
    assert not output.metadata["model"]  # the server's path
    return output


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    """The process and its port."""
    port, log = free_port(), tmp_path_factory.mktemp("service") / "log"
    with running(command("http_service", model, "--port", port), ON_THE_CPU, log) as process:
        Server(port, log).wait_until_ready(process)
        yield process, port


@contextmanager
def serving_here(encoder):
    import uvicorn

    app = runpy.run_path(str(EXAMPLES / "http_service.py"))["create_app"](encoder)
    config = uvicorn.Config(app, host="127.0.0.1", port=free_port(), log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield config.port
    finally:
        server.should_exit = True
        thread.join(SECONDS)


def test_the_service_gives_each_client_its_own_result(service, encoder, pictures):
    process, port = service
    sockets = psutil.Process(process.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN] == [("127.0.0.1", port)]
    with ThreadPoolExecutor(len(pictures)) as clients:
        replies = list(clients.map(lambda path: post(port, path.read_bytes()), pictures))
    for reply, picture in zip(replies, pictures, strict=True):
        assert_encodes(output_of(reply), encoder, picture)


def test_the_service_says_what_is_wrong_with_a_picture(service, encoder, pictures):
    _, port = service
    good = pictures[0].read_bytes()
    for body in (b"", b"no picture", good[:200], bytes(pictures[0])):
        cause = encoder.submit([body]).exception(SECONDS)
        status, reply = post(port, body)
        assert (status, json.loads(reply)) == (400, {"detail": str(cause)})
    assert_encodes(output_of(post(port, good)), encoder, good)


def test_the_service_refuses_a_large_body_before_its_end(service, encoder, pictures):
    _, port = service
    full = pictures[0].read_bytes().ljust(BODY_LIMIT, b"\0")
    assert_encodes(output_of(post(port, full)), encoder, pictures[0])
    # Neither upload is ever finished.
    announced = post(port, b"", {"Content-Length": str(BODY_LIMIT + 1)})
    chunked = post(port, b"%x\r\n%b." % (BODY_LIMIT + 1, full), {"Transfer-Encoding": "chunked"})
    for status, reply in (announced, chunked):
        assert status == 413
        assert b"33,554,432 bytes" in reply


def test_waiting_requests_share_a_replay_and_one_too_many_is_refused(
    checkpoint, pictures, monkeypatch
):
    monkeypatch.setattr(scheduler, "MAX_REQUESTS", 3)
    capture = CaptureConfig(token_budgets=[64], recorder="tape")
    encoder = VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cpu", capture=capture)
    with serving_here(encoder) as port, ThreadPoolExecutor(4) as clients:
        with encoder.engine.lock:  # the tower is busy, and the event loop must still answer
            replies = {clients.submit(post, port, path.read_bytes()): path for path in pictures[:4]}
            refused = next(as_completed(replies, SECONDS))
            wait_until(lambda: len(encoder._scheduler._waiting) == 3)
        status, reply = refused.result()
        assert status == 503
        assert b"queue is full" in reply
        del replies[refused]
        outputs = {path: output_of(reply.result()) for reply, path in replies.items()}
        assert encoder.stats().replays == 1
        for path, out in outputs.items():
            assert_encodes(out, encoder, path)
    with pytest.raises(RuntimeError, match="closed"):
        encoder.submit([pictures[0]])


def assert_rows(folder, encoder, wanted):
    """`wanted` has the path and the picture of each row that must be there."""
    assert sorted(os.listdir(folder)) == [f"{row:08d}.safetensors" for row in wanted]
    for row, (path, picture) in wanted.items():
        out = load_output(folder / f"{row:08d}.safetensors")
        assert (out.metadata["row"], out.metadata["path"]) == (str(row), path)
        assert_encodes(out, encoder, picture)


def test_a_folder_is_encoded_row_by_row_around_its_bad_files(model, encoder, tmp_path):
    names = ["a.png", "b.png", "c.png", "d.png", "e [1].PNG", "f.png", "g/a.png", "test_1.png"]
    folder = "data:photos [2024]::*"
    paths = [tmp_path / folder / name for name in names]
    for row, path in enumerate(paths):
        write_image(path, row, 64, 64 + 32 * row)
    bad = (0, 2, 3)  # half of one batch, and the whole of the next
    for row in bad:
        os.truncate(paths[row], 200)
    paths[0].with_name("notes.txt").write_text("no picture")
    arguments = folder, "out {row}%d", "--batch-size", 2, "--workers", 2
    done = run(tmp_path, "datasets_pipeline", model, *arguments)
    assert (done.returncode, done.stdout) == (1, "encoded 5 of 8 rows\n"), done.stderr
    for row in bad:
        assert re.search(f"row {row}: .*{names[row]}: the image is damaged", done.stderr)
    wanted = {row: (str(path), path) for row, path in enumerate(paths) if row not in bad}
    assert_rows(tmp_path / "out {row}%d", encoder, wanted)


def test_a_hub_data_set_is_encoded_from_its_cache(
    model, encoder, pictures, tmp_path, monkeypatch, capfd
):
    import datasets

    source, cache = tmp_path / "pets", tmp_path / "cache"
    photos = [{"bytes": path.read_bytes(), "path": None} for path in pictures]
    columns = {"photo": [*photos, None], "image": ["a caption"] * 7, "row": [9] * 7}
    dataset = datasets.Dataset.from_dict(columns).cast_column("photo", datasets.Image())
    dataset.to_parquet(source / "test.parquet")
    datasets.load_dataset(str(source), cache_dir=str(cache))
    shutil.move(cache / "pets", cache / "someone___pets")  # where a download would have left it
    options = "--split", "test", "--column", "photo", "--batch-size", 4, "--workers", 2
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    with pytest.raises(SystemExit, match=r"^1$"):
        run_here(
            monkeypatch, "datasets_pipeline", model, "someone/pets", tmp_path / "out", *options
        )
    printed = capfd.readouterr()
    assert printed.out == "encoded 6 of 7 rows\n"
    assert re.search("row 6: .*expected a picture", printed.err)
    assert_rows(tmp_path / "out", encoder, {row: ("", path) for row, path in enumerate(pictures)})


def test_workers_decode_and_each_batch_of_rows_is_saved_at_once(
    model, pictures, tmp_path, monkeypatch
):
    out, calls, encode = tmp_path / "out", [], VisionEncoder.encode_images

    def watched(encoder, batch):
        # A tensor that has come from a worker is in shared memory.
        calls.append(([item.frames.is_shared() for item in batch], len(os.listdir(out))))
        return encode(encoder, batch)

    monkeypatch.setattr(VisionEncoder, "encode_images", watched)
    options = "--batch-size=4", "--workers=1"
    with pytest.raises(SystemExit, match=r"^0$"):
        run_here(monkeypatch, "datasets_pipeline", model, pictures[0].parent, out, *options)
    assert calls == [([True] * 4, 0), ([True] * 2, 4)]


def write_pdf(path, sizes, trailer=""):
    """Each page has a colour of its own, and a black lower left quarter. Returns the colours."""
    colours = [(255, 20 * index, 51) for index in range(len(sizes))]
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(sizes)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(sizes)}>>"]
    for (width, height), colour in zip(sizes, colours, strict=True):
        fill = " ".join(f"{value / 255:f}" for value in colour)
        content = f"{fill} rg 0 0 {width} {height} re f 0 g 0 0 {width / 2} {height / 2} re f"
        page = f"/MediaBox[0 0 {width} {height}]/Contents {len(objects) + 2} 0 R"
        objects.append(f"<</Type/Page/Parent 2 0 R{page}>>")
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n"
    path.write_text(f"{text}{table}{end}%%EOF\n")
    return colours


def test_pages_of_any_size_are_encoded_in_order(model, encoder, tmp_path):
    sizes = [(512, 256), (256, 512), (32, 32), (8192, 8192), *[(512, 512)] * 6]
    colours = write_pdf(tmp_path / "~a [1].pdf", sizes)
    done = run(tmp_path, "pdf_pages", model, "~a [1].pdf", "out {number}%d", "--long-side", 128)
    assert (done.returncode, done.stdout) == (0, "encoded 10 pages\n"), done.stderr
    files = sorted((tmp_path / "out {number}%d").iterdir())
    assert [file.name for file in files] == [f"page-{n:05d}.safetensors" for n in range(1, 11)]
    for file, size, colour in zip(files, sizes, colours, strict=True):
        width, height = (128 * side // max(size) for side in size)
        page = np.full((height, width, 3), colour, np.uint8)
        page[height // 2 :, : width // 2] = 0
        assert_encodes(load_output(file), encoder, page)


def test_each_batch_of_pages_is_saved_and_its_document_closed(model, tmp_path, monkeypatch):
    import pypdfium2

    documents, saved, get_page = [], [], pypdfium2.PdfDocument.get_page

    def watched(document, index):
        assert all(other is document or other.raw is None for other in documents)
        documents.append(document)
        saved.append(len(os.listdir(tmp_path / "out")))
        return get_page(document, index)

    monkeypatch.setattr(pypdfium2.PdfDocument, "get_page", watched)
    write_pdf(tmp_path / "a.pdf", [(64, 64)] * 10)
    run_here(
        monkeypatch, "pdf_pages", model, tmp_path / "a.pdf", tmp_path / "out", "--long-side=64"
    )
    assert saved == [0] * 8 + [8] * 2
    assert documents[0] is not documents[-1]


def test_a_bad_pdf_is_refused_with_the_cause(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.pdf").write_text("no PDF")
    key = "ab" * 32  # not that of the empty password
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{key}>/U<{key}>>>/ID[<00><00>]"
    write_pdf(tmp_path / "locked.pdf", [(64, 64)], lock)
    write_pdf(tmp_path / "ribbon.pdf", [(64, 64), (8192, 8)])
    for name, message in [
        ("missing.pdf", "No such file.*missing.pdf"),
        ("text.pdf", "text.pdf: not a supported"),
        ("locked.pdf", "locked.pdf: the PDF is encrypted"),
        ("ribbon.pdf", "ribbon.pdf, page 2: .*aspect ratio"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_here(monkeypatch, "pdf_pages", model, name, "out")


@pytest.mark.parametrize("example", ["datasets_pipeline", "pdf_pages"])
def test_results_are_not_mixed_with_older_ones(example, model, tmp_path, monkeypatch):
    (tmp_path / "old.safetensors").touch()
    with pytest.raises(SystemExit, match="is not empty"):
        run_here(monkeypatch, example, model, tmp_path, tmp_path)

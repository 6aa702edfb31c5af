import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.batch.provenance import Provenance
from mm_encoder_graphs.batch.sources import InputFile, is_untouched
from mm_encoder_graphs.media.preprocess import Preprocessor
from mm_encoder_graphs.media.sampling import Sampling
from tests.support.models import VISION

# Users' stored results hold these hashes. If one changed, they would have to encode it all again.
RELEASED = {
    "qwen2_vl": "7869f393aa408bb15ee0ba0c476754583639208f5ee189d04d1d4f1d095f716c",
    "qwen2_5_vl": "e08c981ed208ad8853e4706a956d8e818b927e9aab447ed8156376ea2d28da6c",
    "qwen3_vl": "f2b329d18b400fd351264b56e78dfc920266ab871a74fc8e2d44b6d4df17047b",
    "qwen3_vl_moe": "3c014ac44b92de88f3588ffe611f7d4d6ab4fd07bc7952a0cca3f14aaa77e5a3",
    "qwen3_5": "df99b48312824e8898b6912ad5da21b150cf056c8b4df480ed3b118118c246c5",
    "qwen3_5_moe": "9ad31a8fe977919c2833a0eea5f2e0024b62235d76e33d22b3c7c5973fe88722",
}


@pytest.mark.parametrize("model_type", RELEASED)
def test_a_models_hash_is_the_released_one(model_type):
    adapter = adapter_for(model_type, VISION[model_type])
    with VisionEncoder(adapter, Preprocessor(adapter), "cpu", "bf16") as encoder:
        encoder.load_weights(
            (name, (torch.arange(math.prod(shape)) % 97 + len(name)).float().view(shape))
            for name, shape in adapter.weight_shapes().items()
        )
        metadata = Provenance(encoder, "model", Sampling(None, None), None).metadata("image")
    assert metadata["model_sha256"] == RELEASED[model_type]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"model": "renamed", "library_version": "0", "image_rules": "1"}, None),
        ({"model_type": "colqwen2"}, "another model"),
        ({"model": "old", "model_sha256": "f" * 64}, "another model: old (weights ffffffff), not"),
        ({"format_version": "2"}, "format version 2"),
    ],
)
def test_what_makes_a_result_another(change, message):
    adapter = adapter_for("qwen2_vl", VISION["qwen2_vl"])
    with VisionEncoder(adapter, Preprocessor(adapter), "cpu", "bf16") as encoder:
        provenance = Provenance(encoder, "model", Sampling(None, None), None)
    stored = provenance.metadata("image") | {"format_version": "1", "source_sha256": ""}
    difference = provenance.difference(stored | change)
    assert difference is None if message is None else difference.startswith(message)


@pytest.mark.parametrize(
    ("changed", "age", "wait"),
    [(9.5, 0.005, 0.015), (9.5, 0.5, 0), (9, 0.5, 1.5), (9, -3600, 0)],
    ids=["fine times", "an older file", "whole seconds", "a wrong clock"],
)
def test_a_file_is_read_only_after_the_tick_of_its_last_change(
    tmp_path, monkeypatch, changed, age, wait
):
    path, waits = tmp_path / "a", []
    path.write_bytes(b"old")
    stat = SimpleNamespace(
        st_size=3, st_mtime_ns=0, st_ino=0, st_ctime=changed, st_ctime_ns=int(changed * 1e9)
    )

    def sleep(seconds):
        waits.append(seconds)
        path.write_bytes(b"new")

    clock = SimpleNamespace(time=lambda: changed + age, sleep=sleep)
    monkeypatch.setattr("mm_encoder_graphs.batch.sources.time", clock)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: stat)
        opened = InputFile(str(path))
    with opened:
        opened.file.read(1)
        assert opened.content() == (b"new" if wait else b"old")
    assert sum(waits) == pytest.approx(wait)


def test_an_equal_stamp_of_another_file_does_not_count(tmp_path):
    """Two files can have equal stamps, for example on disk images whose times were set to zero."""
    for name in "ab":
        (tmp_path / name).write_text(name)
    with InputFile(str(tmp_path / "a")) as opened:
        stored = opened.metadata()
    assert is_untouched(stored, opened.path, opened.stamp)
    assert not is_untouched(stored | {"source": f"{tmp_path}/b"}, opened.path, opened.stamp)
    assert not is_untouched(stored | {"source_stamp": ""}, opened.path, "")


def test_files_are_read_by_several_threads_at_once(monkeypatch):
    def sha256(_):
        with InputFile(__file__) as file:
            return file.sha256()

    together = Barrier(2)
    monkeypatch.setattr(InputFile, "_read", lambda *_: (together.wait(60), b"a")[1])
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(sha256, range(2))) == {hashlib.sha256(b"a").hexdigest()}

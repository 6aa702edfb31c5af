import json
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, FallbackWarning, accelerate, tuning_tables
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint.geometries import GEOMETRIES
from mm_encoder_graphs.engine import options, selection
from mm_encoder_graphs.errors import SelfCheckError
from mm_encoder_graphs.kernels.registry import CANDIDATES, REFERENCE, Candidate
from mm_encoder_graphs.kernels.target import Target
from mm_encoder_graphs.tower.layers import target_for
from mm_encoder_graphs.tuning_tables import SizeChoice, Table
from tests.support.flash_attention_3 import install
from tests.support.kernels import GPUS
from tests.support.models import (
    VISION,
    assert_matches,
    encode_and_check,
    expected,
    random_pixels,
    tiny_model,
)
from tests.support.operators import OperatorLog
from tests.support.tuning import put_in_cache, table_for

CPU = torch.device("cpu")
SPEC = adapter_for("qwen2_vl", VISION["qwen2_vl"]).spec
GOOD = table_for("qwen2_vl", [(16, {"qkv": "fused-64x64"})])
on_the_tape = pytest.mark.parametrize("target", [("cpu", "tape")], ids=["tape"])


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a [cache]"))


def find(dtype=torch.float32):
    return tuning_tables.find_table(SPEC, target_for(SPEC, CPU, dtype, uses_triton=True), CPU)


def with_size(**changes):
    return GOOD | {"sizes": [GOOD["sizes"][0] | changes]}


def test_the_variable_comes_before_the_cache(monkeypatch, tmp_path):
    assert find() is None
    named = put_in_cache(GOOD).rename(tmp_path / "table.json")
    assert put_in_cache(GOOD) == find().path != named
    assert find(torch.float16) is None
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(tuning_tables.TUNING_ENV_VAR, named.name)
    assert find().path == named


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_a_windows_editor_is_read(encoding):
    put_in_cache(GOOD).write_text(json.dumps(GOOD, indent=1), encoding, newline="\r\n")
    assert find().sizes == [(16, {"qkv": "fused-64x64"}, {})]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (json.dumps(GOOD).encode()[:-9], "damaged"),
        (b"\x80\x04K\x01.", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b" " * (2 << 20), "over the limit of 1,048,576 bytes"),
        ([], "not a table"),
        ({"format": 1, "mode": "speed"}, "not a table"),
        (GOOD | {"format": 2}, "its format is 2"),
        (GOOD | {"key": GOOD["key"] | {"gpu": "NVIDIA T4"}}, "made for gpu 'NVIDIA T4'"),
        (GOOD | {"key": GOOD["key"] | {"triton": "3.0"}}, "made for triton '3.0'"),
        (table_for("qwen3_vl", [(16, {})]), "made for geometry"),
        (table_for("qwen2_vl", [(16, {})], uses_triton=False), "made for kernels 'torch'"),
        (GOOD | {"sizes": []}, "no sizes"),
        (GOOD | {"sizes": [7]}, "each size must have"),
        (with_size(tokens=0), "0 is not a number of tokens"),
        (with_size(tokens="16"), "'16' is not a number of tokens"),
        (with_size(kernels=None), "does not name kernels"),
        (with_size(kernels={"qkv": "os.system"}), "names 'os.system' for 'qkv'"),
        (with_size(kernels={"qkv": ["cublas"]}), r"names \['cublas'\]"),
        (with_size(kernels={"write_pixels": "torch"}), "for 'write_pixels'"),
        (with_size(unpadded_kernels={"mlp_down": "fused-64x64-tma"}), "cannot run here"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_cannot_be_trusted_is_ignored_with_the_cause(content, cause):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    put_in_cache(GOOD).write_bytes(data)
    with pytest.warns(FallbackWarning, match=cause):
        assert find() is None


@pytest.mark.parametrize("make", [lambda path: None, Path.mkdir, os.mkfifo])
def test_a_variable_that_names_no_file_is_ignored_with_a_warning(monkeypatch, tmp_path, make):
    make(tmp_path / "table")
    monkeypatch.setenv(tuning_tables.TUNING_ENV_VAR, str(tmp_path / "table"))
    with pytest.warns(FallbackWarning, match="no such file"):
        assert find() is None


def test_a_table_from_before_an_upgrade_is_reported_until_there_is_a_new_one():
    old = put_in_cache(GOOD | {"key": GOOD["key"] | {"torch": "2.0"}})
    with pytest.warns(FallbackWarning, match="made for torch '2.0'"):
        assert find() is None
    assert put_in_cache(GOOD) == find().path
    assert old.exists()


@pytest.mark.parametrize(
    ("timed", "followed"),
    [
        ([64, 256, 1024, 4096], [64, 64, 256, 1024, 4096, 4096]),
        ([64, 256], [64, 64, 256, None, None, None]),
        ([8], [8, None, None, None, None, None]),
    ],
)
def test_a_size_follows_the_nearest_timed_one_that_is_near_enough(timed, followed):
    fused = [name for name in CANDIDATES["qkv"] if "fused" in name]
    names = dict(zip(timed, fused[: len(timed)], strict=True))
    table = Table(Path(), [SizeChoice(tokens, {"qkv": name}, {}) for tokens, name in names.items()])
    target = Target(GPUS[90], torch.bfloat16, True, 1280, 80, 0)
    chosen = [table.choice_at(SPEC, target, n).get("qkv") for n in (8, 120, 136, 1024, 8192, 65536)]
    assert chosen == [names.get(tokens) for tokens in followed]


def test_weights_that_a_candidate_cannot_read_get_the_default():
    table = Table(Path(), [SizeChoice(16, {"qkv": "fused-64x64-tma", "proj": "fused-64x64"}, {})])
    target = replace(target_for(SPEC, CPU, torch.float32, True), aligned_weights=False)
    assert table.choice_at(SPEC, target, 16) == {"proj": "fused-64x64"}


@on_the_tape
@pytest.mark.usefixtures("no_start_up_check")
def test_each_graph_and_each_eager_run_has_its_own_kernels(make_encoder, caplog):
    path = put_in_cache(
        table_for("qwen2_vl", [(2, {"qkv": "fused-64x128"}), (8, {"proj": "fused-64x128"})])
    )
    with caplog.at_level(logging.INFO, "mm_encoder_graphs"):
        encoder = make_encoder("qwen2_vl", "triton", token_budgets=[2, 8])
    assert encoder.info()["tuning"] == str(path)
    assert "may find faster" not in caplog.text
    chosen = [(g["kernels"]["qkv"], g["kernels"]["proj"]) for g in encoder.info()["graphs"]]
    assert chosen == [("fused-64x128", "cublas"), ("cublas", "fused-64x128")]
    for tokens, fused in ((2, "launch_qkv"), (8, "launch_residual"), (9, "launch_residual")):
        with OperatorLog() as log:
            encode_and_check(encoder, [(1, 2, 2 * tokens)])
        assert {"launch_qkv", "launch_residual"}.intersection(log.names) == {fused}


@on_the_tape
@pytest.mark.usefixtures("no_start_up_check")
def test_without_a_table_the_log_says_once_that_tune_may_help(make_encoder, caplog):
    with caplog.at_level(logging.INFO, "mm_encoder_graphs"):
        make_encoder("qwen2_vl", "torch", token_budgets=[1])
        encode_and_check(make_encoder("qwen2_vl", "triton", token_budgets=[1, 2]), [(1, 2, 2)])
    assert caplog.text.count("`mm-encoder-graphs tune` may find faster kernels") == 1


@on_the_tape
def test_a_tuned_kernel_that_fails_at_start_up_costs_only_its_stage(make_encoder, monkeypatch):
    put_in_cache(table_for("qwen2_vl", [(2, {"qkv": "fused-64x128", "proj": "fused-64x128"})]))
    broken = CANDIDATES["qkv"]["fused-64x128"]._replace(run=lambda *x: x[-1].fill_(1))
    monkeypatch.setitem(CANDIDATES["qkv"], "fused-64x128", broken)
    with pytest.warns(FallbackWarning, match="qkv fused-64x128 failed at start-up") as warned:
        encoder = make_encoder("qwen2_vl", "triton", token_budgets=[1, 2])
    kernels = encoder.info()["graphs"][1]["kernels"]
    assert [w.category for w in warned].count(FallbackWarning) == 1
    assert (kernels["qkv"], kernels["proj"]) == ("cublas", "fused-64x128")
    encode_and_check(encoder, [(1, 2, 4)])


@on_the_tape
def test_a_default_that_the_table_replaces_is_never_launched(make_encoder, monkeypatch):
    """This lets a user avoid a default that crashes the process, as FlashAttention-3 can."""
    untuned = make_encoder("qwen2_vl", "triton", token_budgets=[2])
    assert untuned.info()["graphs"][0]["kernels"]["frame_attention"] == "last-tile-64x64"
    put_in_cache(table_for("qwen2_vl", [(2, {"frame_attention": "torch"})]))
    default = CANDIDATES["frame_attention"]["last-tile-64x64"]
    fatal = default._replace(run=lambda *arguments: pytest.fail("the default was launched"))
    monkeypatch.setitem(CANDIDATES["frame_attention"], "last-tile-64x64", fatal)
    encode_and_check(make_encoder("qwen2_vl", "triton", token_budgets=[2]), [(1, 2, 4), (1, 2, 6)])


@on_the_tape
@pytest.mark.parametrize("down", ["cublas-padded", "fused-64x128"])
@pytest.mark.usefixtures("no_start_up_check")
def test_accelerate_follows_the_choice_for_unpadded_weights_and_sees_edits(target, down):
    sizes = [(4, {"mlp_up": "fused-64x128", "mlp_down": "fused-64x64-tma"}, {"mlp_down": down})]
    put_in_cache(table_for("qwen2_5_vl", sizes))
    model, grids = tiny_model("qwen2_5_vl"), [(1, 2, 6)]
    pixels, visual = random_pixels("qwen2_5_vl", grids), model.model.visual
    config = CaptureConfig(token_budgets=[4], recorder=target[1])
    with accelerate(model, config, kernels="triton") as encoder:
        kernels = encoder.info()["graphs"][0]["kernels"]
        visual.blocks[0].mlp.down_proj.weight.data.mul_(2)
        out = encoder(pixels, grids)
    assert (kernels["mlp_up"], kernels["mlp_down"]) == ("fused-64x128", down)
    assert_matches(out, expected(visual, pixels, grids))


def test_a_tower_with_other_windows_does_not_share_a_table():
    put_in_cache(GOOD)
    for spec, shares in [(replace(SPEC, depth=9), True), (replace(SPEC, window=4), False)]:
        table = tuning_tables.find_table(spec, target_for(spec, CPU, torch.float32, True), CPU)
        assert (table is not None) == shares


def test_installing_flash_attention_3_outdates_a_table(monkeypatch, pretend_gpu):
    pretend_gpu(90)
    with monkeypatch.context() as patch:
        patch.setattr(tuning_tables, "flash_attention_3_applies", lambda target: False)
        put_in_cache(table_for("qwen2_vl", [(16, {})], dtype=torch.bfloat16))
    install(monkeypatch, "own")
    with pytest.warns(FallbackWarning, match="made for flash_attention_3 False"):
        assert find(torch.bfloat16) is None


@pytest.mark.filterwarnings("error")
def test_a_table_that_does_not_count_sglangs_flash_attention_3_is_followed(
    monkeypatch, pretend_gpu
):
    pretend_gpu(90)
    install(monkeypatch, "sglang")
    table = table_for("qwen2_vl", [(16, {})], dtype=torch.bfloat16)
    stored = put_in_cache(table | {"key": table["key"] | {"flash_attention_3": False}})
    assert find(torch.bfloat16).path == stored
    assert put_in_cache(table) == find(torch.bfloat16).path != stored


@pytest.mark.parametrize("place", ["cache", "variable"])
@on_the_tape
@pytest.mark.usefixtures("no_start_up_check")
def test_a_table_that_was_tuned_on_other_kernel_source_is_followed(
    make_encoder, monkeypatch, place
):
    """`tune` of release 6967932 wrote this one. Its key and its name hold a hash of kernels/."""
    (stored,) = (Path(__file__).parent / "fixtures/tuning").iterdir()
    content = json.loads(stored.read_text())
    table_key = tuning_tables.table_key
    versions = {name: content["key"][name] for name in ("torch", "triton", "cuda")}
    monkeypatch.setattr(tuning_tables, "table_key", lambda *given: table_key(*given) | versions)
    outdated = put_in_cache(GOOD | {"key": GOOD["key"] | {"torch": "2.0"}})
    outdated.rename(outdated.with_name(f"{stored.name[:12]}-0.json"))  # so it is tried first
    if place == "cache":
        stored = shutil.copy(stored, outdated.parent)
    else:
        monkeypatch.setenv(tuning_tables.TUNING_ENV_VAR, str(stored))
    info = make_encoder("qwen2_vl", "triton", token_budgets=[4]).info()
    assert info["tuning"] == str(stored)
    assert info["graphs"][0]["kernels"] == content["sizes"][0]["kernels"]
    assert info["graphs"][0]["kernels"]["frame_attention"] == "torch"  # which is not the default


def test_a_table_of_large_sizes_leaves_small_ones_their_defaults():
    table = Table(Path(), [SizeChoice(1024, {"qkv": "fused-64x64"}, {})])
    target = Target(GPUS[90], torch.bfloat16, True, 1280, 80, 0)
    chosen = [table.choice_at(SPEC, target, tokens).get("qkv") for tokens in (8, 511, 512)]
    assert chosen == [None, None, "fused-64x64"]


def test_padded_weights_ignore_the_choice_for_unpadded_ones():
    table = Table(Path(), [SizeChoice(16, {"mlp_up": "fused-64x64"}, {"mlp_up": "fused-64x128"})])
    target = target_for(SPEC, CPU, torch.float32, uses_triton=True)
    assert table.choice_at(SPEC, target, 16) == {"mlp_up": "fused-64x64"}


@on_the_tape
@pytest.mark.usefixtures("no_start_up_check")
def test_accelerate_uses_no_tma_kernel_on_a_misaligned_matrix(target):
    put_in_cache(table_for("qwen2_vl", [(4, {"proj": "fused-64x64-tma"})]))
    model, grids = tiny_model("qwen2_vl"), [(1, 2, 6)]
    weight = model.model.visual.blocks[1].attn.proj.weight
    weight.data = torch.empty(weight.numel() + 2)[2:].view_as(weight).copy_(weight.data)
    pixels, config = random_pixels("qwen2_vl", grids), CaptureConfig([4], recorder=target[1])
    with accelerate(model, config, kernels="triton") as encoder:
        assert encoder.info()["graphs"][0]["kernels"]["proj"] == "cublas"
        assert_matches(encoder(pixels, grids), expected("qwen2_vl", pixels, grids))


@on_the_tape
@pytest.mark.parametrize("tokens", [2, 8])
def test_the_kernels_of_every_size_are_checked_together(make_encoder, monkeypatch, tokens):
    sizes = [(size, {"proj": "wrong"} if size == tokens else {}) for size in (2, 8)]
    wrong = Candidate(lambda *x: 2 * REFERENCE.proj(*x), lambda target: True)
    monkeypatch.setitem(CANDIDATES["proj"], "wrong", wrong)
    monkeypatch.setattr(selection, "check_candidate", lambda *arguments: None)  # it passes alone
    put_in_cache(table_for("qwen2_vl", sizes))
    with pytest.raises(SelfCheckError, match="a row differs from plain PyTorch"):
        make_encoder("qwen2_vl", "triton", token_budgets=[2, 8])


@on_the_tape
def test_the_fall_back_to_torch_leaves_the_tables_kernels_behind(make_encoder, monkeypatch):
    monkeypatch.setitem(options.AUTO, "cpu", ("triton", "tape"))
    monkeypatch.setattr(selection, "why_unusable", lambda *arguments: "no compiler")
    put_in_cache(GOOD)
    with pytest.warns(FallbackWarning, match="no compiler"):
        encoder = make_encoder("qwen2_vl", "auto", token_budgets=[16])
    info = encoder.info()
    assert (info["tuning"], info["graphs"][0]["kernels"]["qkv"]) == (None, "torch")
    encode_and_check(encoder, [(1, 4, 6)])


def test_towers_with_the_same_blocks_but_other_frames_have_their_own_tables():
    specs = [
        adapter_for(*GEOMETRIES[name]).spec
        for name in ("smolvlm-256m", "siglip-base-224", "qwen3.5-0.8b")
    ]
    target = target_for(specs[0], CPU, torch.float32, uses_triton=True)
    assert (
        len(
            {tuning_tables.cache_path(tuning_tables.table_key(spec, target, CPU)) for spec in specs}
        )
        == 3
    )

import weakref
from dataclasses import replace

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, FallbackWarning, VisionEncoder
from mm_encoder_graphs.engine import options
from mm_encoder_graphs.engine.buffers import Buffers
from mm_encoder_graphs.engine.engine import Engine
from mm_encoder_graphs.engine.recorders import CudaRecorder
from mm_encoder_graphs.engine.self_check import check_kernels
from mm_encoder_graphs.engine.tape import TapeRecorder
from mm_encoder_graphs.errors import SelfCheckError
from mm_encoder_graphs.kernels import pixels, qkv
from mm_encoder_graphs.kernels.registry import CANDIDATES, REFERENCE
from mm_encoder_graphs.kernels.rope import rope_reference
from mm_encoder_graphs.kernels.segments import Segments
from tests.support.models import encode_and_check


def fail_to_compile(*arguments):
    raise RuntimeError("ptxas is missing\nand a long log follows")


def skip_padding(segments, rows, dtype):
    def attend(qkv, out):
        REFERENCE.frame_attention(segments, rows, dtype)(qkv, out)
        out[segments.offsets[-1] :] = torch.nan

    return attend


def merge_frames(segments, rows, dtype):
    return REFERENCE.frame_attention(Segments(segments.offsets[[0, -1]], rows), rows, dtype)


def mirrored_rope(qkv, cos, sin, *norms):
    rope_reference(qkv, cos, -sin, *norms)


def in_place_of(module, name, function):
    return lambda monkeypatch: monkeypatch.setattr(module, name, function)


def as_triton_attention(bind):
    def spoil(monkeypatch):
        for name, candidate in CANDIDATES["frame_attention"].items():
            if name != "torch":
                monkeypatch.setitem(
                    CANDIDATES["frame_attention"], name, candidate._replace(run=bind)
                )

    return spoil


BROKEN = {
    "compile": (in_place_of(qkv, "rope", fail_to_compile), r"RuntimeError: ptxas is missing(\)|$)"),
    "rope": (in_place_of(qkv, "rope", mirrored_rope), "qkv cublas: a row differs from plain"),
    "pixels": (in_place_of(pixels, "write_pixels", lambda *x: x[-1].zero_()), "differs from plain"),
    "segments": (as_triton_attention(merge_frames), "frame_attention .* not finite"),
    "padding": (as_triton_attention(skip_padding), "not finite"),
}


@pytest.fixture
def auto_as_on_cuda(monkeypatch):
    """Makes `auto` try Triton and a recorder on a CPU, as it does on CUDA."""
    monkeypatch.setitem(options.AUTO, "cpu", ("triton", "tape"))


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.usefixtures("auto_as_on_cuda")
def test_broken_kernels_fall_back_or_raise(make_encoder, monkeypatch, fault):
    spoil, cause = BROKEN[fault]
    spoil(monkeypatch)
    with pytest.raises(SelfCheckError, match=cause):
        make_encoder("qwen2_5_vl", "triton", token_budgets=[16])
    with pytest.warns(FallbackWarning, match=cause) as warned:
        encoder = make_encoder("qwen2_5_vl", "auto", token_budgets=[16])
    assert [w.category for w in warned].count(FallbackWarning) == 1
    encode_and_check(encoder, [(1, 4, 6)])
    assert (encoder.info()["kernels"], encoder.stats().replays) == ("torch", 1)


@pytest.mark.parametrize(
    "fault",
    [
        {"qkv": lambda x, parts, cos, sin, out: REFERENCE.qkv(x, parts, cos, -sin, out)},
        {"frame_attention": merge_frames},
    ],
    ids=["rope", "segments"],
)
def test_the_check_sees_faults_through_bf16_rounding(make_encoder, fault):
    engine = make_encoder("qwen3_vl", "torch", torch.bfloat16, token_budgets=[16]).engine
    target = engine.tower.target(uses_triton=False)
    check_kernels(engine.tower, target, [REFERENCE], engine.transfer)
    with pytest.raises(SelfCheckError, match="differs from plain"):
        check_kernels(
            engine.tower, target, [REFERENCE, replace(REFERENCE, **fault)], engine.transfer
        )


@pytest.mark.usefixtures("auto_as_on_cuda")
def test_auto_keeps_what_passes(make_encoder):
    encoder = make_encoder("qwen3_vl", "auto", token_budgets=[4], recorder="auto")
    assert (encoder.info()["kernels"], encoder.budgets) == ("triton", [4])


def freeze_the_dummys_layout(monkeypatch):
    run, frozen = Buffers.run, {}
    for recorder in (TapeRecorder, CudaRecorder):

        def record(self, recorded, record=recorder.record):
            def run_frozen(buffers, tower, kernels):
                run(replace(buffers, layout=frozen[buffers.format]), tower, kernels)

            with monkeypatch.context() as patch:
                patch.setattr(Buffers, "run", lambda b, *_: frozen.update({b.format: b.layout + 0}))
                recorded()
                patch.setattr(Buffers, "run", run_frozen)
                return record(self, recorded)

        monkeypatch.setattr(recorder, "record", record)


def read_on_the_host(monkeypatch):
    run = Buffers.run

    def reading_run(buffers, *arguments):
        buffers.layout.tolist()
        run(buffers, *arguments)

    monkeypatch.setattr(Buffers, "run", reading_run)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(freeze_the_dummys_layout, "differs from an eager run"), (read_on_the_host, "(?i)captur")],
)
@pytest.mark.usefixtures("auto_as_on_cuda")
def test_broken_graphs_fall_back_or_raise(make_encoder, monkeypatch, spoil, cause):
    spoil(monkeypatch)
    with pytest.raises(SelfCheckError, match=cause):
        make_encoder("qwen2_vl", "torch", token_budgets=[16])
    with pytest.warns(FallbackWarning, match=cause) as warned:
        encoder = make_encoder("qwen2_vl", "torch", token_budgets=[16], recorder="auto")
    assert [w.category for w in warned].count(FallbackWarning) == 1
    encode_and_check(encoder, [(1, 4, 6)])
    assert (encoder.budgets, encoder.stats().graphs, encoder.stats().eager_items) == ([], 0, 1)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_tokens": 24}, "lower max_tokens"),
        ({"token_budgets": [8, 16, 24]}, "lower the largest of token_budgets"),
        ({"item_tokens": 8, "max_items": 3}, "lower max_items"),
    ],
)
def test_out_of_memory_releases_everything_and_names_the_setting(
    make_encoder, monkeypatch, settings, named
):
    taken, run = [], Buffers.run

    def run_out_at_the_last_graph(buffers, tower, kernels):
        taken.extend(
            weakref.ref(x.untyped_storage())
            for x in (buffers.pixels, next(iter(tower.weights.values())))
        )
        if buffers.format.tokens == 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        run(buffers, tower, kernels)

    monkeypatch.setattr(Buffers, "run", run_out_at_the_last_graph)
    with pytest.raises(torch.OutOfMemoryError, match=named) as caught:
        make_encoder("qwen2_vl", **settings)
    # The memory must be free even while the caller holds the error and its traceback.
    assert caught.value.__traceback__ is not None
    assert taken
    assert [reference for reference in taken if reference() is not None] == []


def test_buffers_larger_than_the_machine(make_encoder, monkeypatch):
    # Raise the limit, since within it this small tower's buffers would fit a large machine.
    for module in ("engine.config", "adapters.base"):
        monkeypatch.setattr(f"mm_encoder_graphs.{module}.MAX_TOKENS", 2**36)
    with pytest.raises(torch.OutOfMemoryError, match="lower the largest of token_budgets"):
        make_encoder("qwen2_vl", token_budgets=[2**36], max_items=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernels": "cuda"}, "kernels must be one of"),
        ({"capture": CaptureConfig(recorder="cuda")}, "needs a CUDA device"),
        ({"capture": "configs/latency.toml"}, "CaptureConfig.from_file"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"device": "gpu"}, "device must be like"),
        ({"device": "cuda:99"}, "does not exist"),
        ({"kernels": "triton", "dtype": "bf16"}, "kernels='triton' cannot be used"),
        ({"min_pixels": 9, "max_pixels": 4}, "min_pixels = 9 is above max_pixels = 4"),
        ({"max_pixels": 0}, "max_pixels must be a positive integer"),
    ],
)
def test_bad_choices_fail_before_the_checkpoint_is_read(arguments, message):
    with pytest.raises(ValueError, match=message):
        VisionEncoder.from_pretrained("/no/such/folder", **{"device": "cpu", **arguments})


def replay_nothing(graph):
    pass


def replay_with_one_token_off(graph):
    graph.replay()
    graph.buffers.out[-1, 0] *= 1.001


@pytest.mark.parametrize("replay", [replay_nothing, replay_with_one_token_off])
@pytest.mark.parametrize("budget", [40, 48, 56])
def test_every_graph_must_replay_every_token_right(make_encoder, monkeypatch, replay, budget):
    record = Engine._record

    def record_one_badly(*arguments):
        graph = record(*arguments)
        is_bad = graph.budgets == (budget,)
        return graph._replace(replay=lambda: replay(graph)) if is_bad else graph

    monkeypatch.setattr(Engine, "_record", record_one_badly)
    with pytest.raises(SelfCheckError, match=f"differs from an eager run at {budget} tokens"):
        make_encoder("qwen3_vl", "torch", token_budgets=[40, 48, 56])


def test_a_kernel_that_is_wrong_in_one_row_is_refused(make_encoder, monkeypatch):
    def rope(qkv, *rest):
        rope_reference(qkv, *rest)
        qkv[-1] *= 1.001

    monkeypatch.setattr(qkv, "rope", rope)
    with pytest.raises(SelfCheckError, match="qkv cublas: a row differs from plain PyTorch by"):
        make_encoder("qwen2_vl", "triton", token_budgets=[16])


def test_attention_that_hides_a_nan_is_refused(make_encoder, monkeypatch):
    def bind(segments, rows, dtype):
        attend = REFERENCE.frame_attention(segments, rows, dtype)
        return lambda qkv, out: attend(qkv.nan_to_num(), out)

    for name, candidate in CANDIDATES["frame_attention"].items():
        monkeypatch.setitem(CANDIDATES["frame_attention"], name, candidate._replace(run=bind))
    with pytest.raises(SelfCheckError, match=r"frame_attention .* hides a NaN"):
        make_encoder("qwen2_vl", "triton", token_budgets=[16])


def test_the_check_of_a_whole_tower_refuses_nan_in_padding(make_encoder):
    def head_up(x, layers, activation, out):
        REFERENCE.head_up(x, layers, activation, out)
        out[:, -1] = torch.nan  # the last token is padding

    engine = make_encoder("qwen2_vl", "torch", token_budgets=[16]).engine
    target = engine.tower.target(uses_triton=False)
    kernels = replace(REFERENCE, head_up=head_up)
    with pytest.raises(SelfCheckError, match="the result is not finite"):
        check_kernels(engine.tower, target, [kernels], engine.transfer)


def test_torchs_own_attention_is_checked_on_a_gpu(make_encoder, monkeypatch, pretend_gpu):
    pretend_gpu(90)
    merging = CANDIDATES["frame_attention"]["torch"]._replace(run=merge_frames)
    monkeypatch.setitem(CANDIDATES["frame_attention"], "torch", merging)
    with pytest.raises(SelfCheckError, match="kernels='torch' failed at start-up: frame_attention"):
        make_encoder("qwen2_vl", "torch", token_budgets=[16])


def test_a_graph_cannot_pass_on_what_the_eager_run_left_in_its_scratch(make_encoder, monkeypatch):
    record = Engine._record

    def record_only_the_last_matmul(engine, *arguments):
        graph, down = record(engine, *arguments), engine.tower.head._mlp._down
        hidden = graph.buffers.scratch.wide_as(16, down.weight.shape[1])
        return graph._replace(
            replay=lambda: torch.addmm(down.bias, hidden, down.weight.T, out=graph.buffers.out[0])
        )

    monkeypatch.setattr(Engine, "_record", record_only_the_last_matmul)
    with pytest.raises(SelfCheckError, match="differs from an eager run at 16 tokens"):
        make_encoder("qwen2_vl", "torch", token_budgets=[16])

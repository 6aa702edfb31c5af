import gc
from collections import Counter

import pytest
import torch

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.engine.buffers import Buffers
from mm_encoder_graphs.engine.items import Item
from mm_encoder_graphs.engine.recorders import CudaRecorder
from mm_encoder_graphs.engine.tape import TapeRecorder
from mm_encoder_graphs.engine.transfer import UPLOAD_AHEAD_BYTES
from mm_encoder_graphs.tower.layers import Tower
from tests.support.models import (
    FAMILIES,
    assert_matches,
    encode_and_check,
    expected,
    random_pixels,
    stock_tower,
    tiny_model,
)
from tests.support.operators import OperatorLog

pytestmark = pytest.mark.usefixtures("no_start_up_check")
each_family = pytest.mark.parametrize("family", FAMILIES)
each_kernel_set = pytest.mark.parametrize("kernels", ["torch", "triton"])


def static_tensors(graph):
    buffers = graph.buffers
    return buffers.pixels, buffers.layout, *buffers.scratch, buffers.out


@each_family
@each_kernel_set
def test_padding_is_finite_after_every_operation(make_encoder, family, kernels):
    encoder = make_encoder(family, kernels, token_budgets=[16])
    engine, graph = encoder.engine, encoder.engine.graphs[0]
    for tensor in static_tensors(graph):
        tensor.zero_()
    graph.buffers.pixels.fill_(torch.nan)
    item = Item(random_pixels(family, [(1, 2, 6)]), (1, 2, 6))
    graph.buffers.fill([item], [], graph.kernels, engine.transfer)

    def check(name):
        assert all(tensor.isfinite().all() for tensor in static_tensors(graph)), name

    with OperatorLog(check) as log:
        graph.buffers.run(engine.tower, graph.kernels)
    assert len(log.names) > 20


@each_family
@each_kernel_set
def test_nan_reaches_no_other_item_and_no_later_call(make_encoder, family, kernels):
    encoder = make_encoder(family, kernels, token_budgets=[16])
    grids = [(1, 2, 6), (1, 4, 6), (2, 2, 4)]
    pixels = random_pixels(family, grids)
    pixels[12:36:5] = torch.nan
    before, poisoned, after = encoder(pixels, grids).split()
    assert poisoned.embeddings.isnan().all()
    assert_matches(before, expected(family, pixels[:12], grids[:1]))
    assert_matches(after, expected(family, pixels[36:], grids[2:]))
    encode_and_check(encoder, [(1, 2, 2)])
    assert encoder.stats().replays == 2


def test_no_real_row_reads_a_padding_row(make_encoder, monkeypatch):
    encoder = make_encoder("qwen2_5_vl", token_budgets=[16])
    fill = Buffers.fill

    def fill_with_nan_padding(buffers, *arguments):
        fill(buffers, *arguments)
        buffers.pixels[20:] = torch.nan

    monkeypatch.setattr(Buffers, "fill", fill_with_nan_padding)
    encode_and_check(encoder, [(1, 2, 10)])


def test_graphs_are_captured_at_start_up_largest_first_on_one_set_of_buffers(
    make_encoder, monkeypatch
):
    recorded, forward = [], Tower.forward

    def noting_forward(self, kernels, pixels, *rest):
        recorded.append(len(pixels) // 4)
        forward(self, kernels, pixels, *rest)

    for recorder in (TapeRecorder, CudaRecorder):

        def record(self, run, record=recorder.record):
            with monkeypatch.context() as patch:
                patch.setattr(Tower, "forward", noting_forward)
                return record(self, run)

        monkeypatch.setattr(recorder, "record", record)
    encoder = make_encoder("qwen3_vl", token_budgets=[8, 32, 16])
    assert list(dict.fromkeys(recorded)) == [32, 16, 8]

    def addresses():
        graphs = encoder.engine.graphs
        return {tuple(tensor.data_ptr() for tensor in static_tensors(graph)) for graph in graphs}

    before = addresses()
    monkeypatch.setattr(Tower, "forward", None)  # a replay never runs the model's Python
    outs = [encode_and_check(encoder, [(1, 2, 2 * tokens)]) for tokens in (8, 32, 5, 16)]
    assert len(before) == 1
    assert addresses() == before
    returned = {x.untyped_storage().data_ptr() for o in outs for x in (o.embeddings, *o.deepstack)}
    assert returned.isdisjoint(before.pop())


def test_equal_capacities_share_a_graph(make_encoder):
    encoder = make_encoder("qwen2_vl", token_budgets=[81, 85, 3], max_items=8)
    assert encoder.budgets == [3, 81, 85]
    assert [graph.capacity.tokens for graph in encoder.engine.graphs] == [3, 88]
    assert encoder.stats().graphs == 2


def test_more_items_than_a_graph_holds(make_encoder):
    encoder = make_encoder("qwen2_vl", token_budgets=[64], max_items=2)
    encode_and_check(encoder, [(1, 2, 4)] * 5)
    assert encoder.stats().replays == 3


@each_family
def test_new_weights_need_no_recapture(make_encoder, family):
    encoder, other = make_encoder(family, token_budgets=[16]), tiny_model(family, 1).model.visual
    graphs, pixels = encoder.engine.graphs, random_pixels(family, [(1, 6, 8)])
    assert encoder.load_weights(other.state_dict().items()) == set(other.state_dict())
    encoder.capture()
    assert_matches(encoder(pixels, [(1, 6, 8)]), expected(other, pixels, [(1, 6, 8)]))
    assert encoder.engine.graphs is graphs


def test_a_refused_weight_changes_none(make_encoder):
    encoder = make_encoder("qwen2_vl", token_budgets=[16])
    good = torch.zeros_like(stock_tower("qwen2_vl").merger.ln_q.weight)
    with pytest.raises(ValueError, match=r"merger\.ln_q\.bias has shape \[1\]"):
        encoder.load_weights([("merger.ln_q.weight", good), ("merger.ln_q.bias", torch.zeros(1))])
    encode_and_check(encoder, [(1, 4, 4)])


@each_family
def test_an_untuned_block_takes_at_most_nine_launches_and_one_for_a_gate(make_encoder, family):
    encoder = make_encoder(family, "triton", recorder="none")
    with OperatorLog() as log:
        encoder(random_pixels(family, [(1, 2, 4)]), [(1, 2, 4)])
    starts = [at for at, name in enumerate(log.names) if name == "launch_rope"]
    spec = encoder.adapter.spec
    assert len(starts) == spec.depth
    merger = 4 if spec.deepstack_blocks else 0  # a norm, two matmuls and their activation
    block = log.names[starts[0] : starts[1]]
    assert len(block) <= 9 + spec.gated + merger, Counter(block)


def tensor_bytes(device):
    gc.collect()
    if device == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.device.type == "cpu")
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def test_memory_does_not_grow_with_each_new_shape(make_encoder, device):
    encoder = make_encoder("qwen2_vl", token_budgets=[16, 64, 200])
    pixels = random_pixels("qwen2_vl", [(1, 2, 400)])

    def sweep(ks):
        for k in ks:
            encoder(pixels[: 4 * k], [(1, 2, 2 * k)])
        return tensor_bytes(device), encoder.stats().graphs

    first = sweep([1])
    assert sweep(range(1, 201, 5)) == sweep(range(2, 201, 17)) == first
    assert encoder.stats().eager_items == 0


@pytest.mark.parametrize("graphs", [True, False])
def test_a_long_video_works_in_the_largest_budgets_memory(
    make_encoder, monkeypatch, target, graphs
):
    """The tower's arithmetic is left out, as it would take minutes on a CPU."""
    allocated, allocate = [], Buffers.allocate

    def noting_allocate(layout, *arguments):
        allocated.append(layout.tokens)
        return allocate(layout, *arguments)

    encoder = make_encoder(
        "qwen2_vl", token_budgets=[1152], recorder=target[1] if graphs else "none"
    )
    monkeypatch.setattr(Buffers, "allocate", noting_allocate)
    monkeypatch.setattr(Buffers, "run", lambda *arguments: None)
    engine = encoder.engine
    engine.graphs[:] = [graph._replace(replay=lambda: None) for graph in engine.graphs]
    out = encoder(torch.zeros(1, 1176).expand(256 * 48 * 48, -1), [(256, 48, 48)])
    assert out.embeddings.shape == (256 * 576, 64)
    assert allocated == ([] if graphs else [1152] * 128)
    assert encoder.stats().replays == (128 if graphs else 0)


@pytest.mark.gpu
def test_a_long_video_from_the_host_is_not_uploaded_whole(checkpoint):
    config = CaptureConfig(token_budgets=[1152], recorder="cuda")
    frame = random_pixels("qwen2_vl", [(1, 48, 48)])
    with VisionEncoder.from_pretrained(checkpoint("qwen2_vl"), "cuda", "fp32", capture=config) as e:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        out = e(frame.repeat(256, 1), [(256, 48, 48)])
        assert torch.cuda.max_memory_reserved() - before < 2 * UPLOAD_AHEAD_BYTES
        wanted = expected("qwen2_vl", frame, [(1, 48, 48)])
        assert_matches(out, wanted.repeat(1, 256, 1))

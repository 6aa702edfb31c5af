"""A long call holds only some of its pictures at a time."""

import io
import weakref
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from mm_encoder_graphs import CaptureConfig, accelerate
from mm_encoder_graphs.engine import requests
from mm_encoder_graphs.media.resizing import Resizer
from tests.support.media_files import clip, noise
from tests.support.models import assert_matches, stacked, tiny_model

PICTURES = [noise(seed, 64, 64) for seed in range(11)]


@pytest.fixture(autouse=True)
def _no_reading_ahead(set_threads):
    set_threads(1)


def in_rounds_of(tokens, encoder):
    encoder._scheduler._direct_round_tokens = tokens
    return encoder


@pytest.fixture
def encoder(make_encoder):
    made = make_encoder("qwen3_vl", token_budgets=[4, 12])
    made.preprocessor.min_pixels = 64 * 64
    return in_rounds_of(12, made)


def assert_same(actual, wanted):
    assert torch.equal(actual.grid_thw, wanted.grid_thw)
    assert actual.embeddings.shape == wanted.embeddings.shape
    if len(wanted.embeddings):
        assert_matches(actual, stacked(wanted))
    assert [each.kind for each in actual.origins] == [each.kind for each in wanted.origins]


@pytest.mark.parametrize("count", [0, 3, 11])
def test_few_pictures_are_held_and_the_result_is_whole(encoder, monkeypatch, count):
    wanted = encoder.encode_images(encoder.prepare_images(PICTURES[:count]))
    made, alive, resize = [], [0], Resizer.image

    def watched(resizer, picture):
        made.append(weakref.ref((prepared := resize(resizer, picture)).frames))
        alive.append(sum(ref() is not None for ref in made))
        return prepared

    monkeypatch.setattr(Resizer, "image", watched)
    assert_same(encoder.encode_images(iter(PICTURES[:count])), wanted)
    assert max(alive) == min(count, 3)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_round_runs_as_soon_as_it_is_full(encoder, monkeypatch, set_threads, threads):
    """The pictures have 4 tokens, except one of 8, and a round takes 12."""
    set_threads(threads)
    taken, rounds, run = [], [], encoder.engine.run

    def pictures():
        for picture in [*PICTURES[:5], noise(0, 64, 128), *PICTURES]:
            taken.append(picture)
            yield picture

    def watched(items):
        rounds.append((len(items), len(taken)))
        return run(items)

    monkeypatch.setattr(encoder.engine, "run", watched)
    encoder.encode_images(pictures())
    ahead = 0 if threads == 1 else 3
    wanted = [(3, 3), (2, 6), (2, 7), (3, 10), (3, 13), (3, 16), (1, 17)]
    assert rounds == [(items, min(17, read + ahead)) for items, read in wanted]


def test_videos_keep_their_times(encoder):
    videos, rates = [clip(4, 64, 64), clip(2, 64, 64), clip(3, 64, 64)], [1, 2, 4]
    out = encoder.encode_videos(videos, frame_rate=rates)
    assert_same(out, encoder.encode_videos(encoder.preprocessor.prepare_videos(videos)))
    assert out.timestamps.tolist() == [0, 1, 2, 3, 0, 0.5, 0, 0.25, 0.5]


def test_a_late_error_counts_items_as_the_caller_does(encoder, make_encoder):
    foreign = make_encoder("qwen2_vl", recorder="none").prepare_images(PICTURES[0])[0]
    for bad in (None, foreign):
        with pytest.raises(ValueError, match=r"^item 11\b"):
            encoder.encode_images([*PICTURES, bad])


def test_no_result_mixes_old_and_new_weights(encoder, monkeypatch):
    name, weight = next(item for item in encoder.engine.weights.items() if "merger" in item[0])
    resize = Resizer.image

    def load_at_every_picture(resizer, picture):
        encoder.load_weights([(name, weight + 0.01)])
        return resize(resizer, picture)

    with monkeypatch.context() as patch:
        patch.setattr(Resizer, "image", load_at_every_picture)
        Image.fromarray(PICTURES[0]).save(file := io.BytesIO(), "PNG")
        stream = SimpleNamespace(read=io.BytesIO(file.getvalue()).read)
        for once in (iter(PICTURES), [stream, *PICTURES]):
            with pytest.raises(RuntimeError, match="the weights changed during the call"):
                encoder.encode_images(once)
        out = encoder.encode_images(PICTURES)
    assert_same(out, encoder.encode_images(PICTURES))


def test_a_result_that_fits_only_once_is_joined_through_the_host(device, monkeypatch):
    whole, empty = torch.arange(48.0, device=device).view(2, 6, 4), torch.empty
    parts = list(whole.split(2, dim=1))

    def fails_once(*args, **kwargs):
        monkeypatch.setattr(torch, "empty", empty)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", fails_once)
    assert torch.equal(requests._join(parts), whole)
    assert torch.empty is empty  # so the first allocation did fail
    assert not parts


@pytest.mark.parametrize(("count", "parts"), [(3, 1), (6, 2)])
def test_parts_are_handed_from_a_generators_stream_to_the_callers(
    encoder, monkeypatch, count, parts
):
    streams, calls = ["caller"], []

    class Mark:
        def __init__(self, device):
            self.stream = streams[-1]

        def hand_to_current_stream(self, tensors):
            calls.append(f"{len(tensors)} from {self.stream} to {streams[-1]}")

    def pictures():
        streams.append("side")
        yield from PICTURES[:count]
        streams.pop()

    monkeypatch.setattr(requests, "StreamMark", Mark)
    encoder.encode_images(pictures())
    assert calls == [f"{parts} from side to caller"]


def test_an_overflow_in_a_later_part_names_the_callers_item(make_encoder):
    encoder = make_encoder("qwen2_vl", dtype=torch.float16, token_budgets=[32])
    weight = encoder.engine.weights["patch_embed.proj.weight"].clone()
    weight[0] = 40  # a white patch sums to more than float16 holds, and a grey one does not
    encoder.load_weights([("patch_embed.proj.weight", weight)])
    grey, white = (torch.full((56, 56, 3), value, dtype=torch.uint8) for value in (120, 255))
    with pytest.raises(ValueError, match=r"^item 7 overflows float16"):
        in_rounds_of(12, encoder).encode_images([grey] * 7 + [white])


def replace_weight(norm):
    norm.weight = torch.nn.Parameter(2 * norm.weight.detach())


def edit_weight_in_place(norm):
    norm.load_state_dict(norm.state_dict() | {"weight": 2 * norm.weight})


@pytest.mark.parametrize("change", [replace_weight, edit_weight_in_place])
@pytest.mark.parametrize("inference_mode", [False, True])
def test_no_result_mixes_a_models_old_and_new_weights(target, change, inference_mode):
    model = tiny_model("qwen2_vl").to(target[0])

    def pictures():
        yield noise(0, 56, 56)
        change(model.model.visual.merger.ln_q)
        yield noise(1, 56, 56)

    with (
        torch.inference_mode(inference_mode),
        accelerate(model, CaptureConfig([4], recorder=target[1])) as encoder,
        pytest.raises(RuntimeError, match="the weights changed during the call"),
    ):
        in_rounds_of(1, encoder).encode_images(pictures())


@pytest.mark.parametrize("is_counted", [True, False])
def test_an_edit_is_noticed_after_more_edits_of_another_weight(target, is_counted):
    model = tiny_model("qwen2_vl").to(target[0])
    for _ in range(9):
        edit_weight_in_place(model.model.visual.blocks[0].norm1)

    def pictures():
        yield noise(0, 56, 56)
        if is_counted:  # one value, which the fingerprint's samples miss
            with torch.no_grad():
                model.model.visual.patch_embed.proj.weight.view(-1)[12345] += 1
        else:
            model.model.visual.merger.ln_q.weight.data += 1
        yield noise(1, 56, 56)

    with (
        accelerate(model, CaptureConfig([4], recorder=target[1])) as encoder,
        pytest.raises(RuntimeError, match="the weights changed during the call"),
    ):
        in_rounds_of(1, encoder).encode_images(pictures())

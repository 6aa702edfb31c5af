import base64
import io
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

from mm_encoder_graphs import vllm_image_embeds, vllm_video_embeds
from mm_encoder_graphs.output import EncoderOutput, Origin, save_output

GRIDS = [[1, 2, 4], [1, 20, 30]]


def result(levels=2, grids=GRIDS, dtype=torch.float32, device="cpu"):
    tokens = sum(t * h * w for t, h, w in grids) // 4
    values = torch.randn(1 + levels, tokens, 8, generator=torch.Generator().manual_seed(0))
    main, *deepstack = values.to(device, dtype)
    return EncoderOutput(main, tuple(deepstack), torch.tensor(grids).reshape(-1, 3))


def decoded(text):
    return torch.load(io.BytesIO(base64.b64decode(text, validate=True)), weights_only=True)


@pytest.mark.parametrize("levels", [0, 2])
def test_deepstack_follows_the_embeddings_in_each_row(levels, device):
    out = result(levels, device=device)
    given = vllm_image_embeds(out)
    assert given.keys() == {"image_embeds", "image_grid_thw"}
    assert given["image_grid_thw"].tolist() == GRIDS
    columns = given["image_embeds"].split(8, dim=1)
    for actual, wanted in zip(columns, (out.embeddings, *out.deepstack), strict=True):
        assert torch.equal(actual, wanted.cpu())


@pytest.mark.parametrize("levels", [0, 2])
def test_http_gives_one_part_for_each_image_with_only_its_own_bytes(levels):
    out = result(levels, dtype=torch.bfloat16)
    parts = json.loads(json.dumps(vllm_image_embeds(out, http=True)))
    rows = vllm_image_embeds(out)["image_embeds"].split([2, 150])
    for part, wanted, grid in zip(parts, rows, GRIDS, strict=True):
        assert part["type"] == "image_embeds"
        actual = decoded(part["image_embeds"]["image_embeds"])
        assert actual.dtype == torch.bfloat16
        assert torch.equal(actual, wanted)
        assert actual.untyped_storage().nbytes() == wanted.nbytes
        assert decoded(part["image_embeds"]["image_grid_thw"]).tolist() == grid


@pytest.mark.parametrize("as_path", [str, lambda path: path])
def test_a_file_gives_what_its_result_gives(tmp_path, as_path):
    save_output(tmp_path / "a.safetensors", result())
    actual = vllm_image_embeds(as_path(tmp_path / "a.safetensors"))
    torch.testing.assert_close(actual, vllm_image_embeds(result()), rtol=0, atol=0)


@pytest.mark.parametrize("http", [False, True])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (result(grids=[[1, 2, 2], [3, 2, 2]]), "item 1 is a video"),
        (result(grids=[]), "no images"),
        (torch.zeros(4, 8), "result or a path, not Tensor"),
    ],
)
def test_what_is_not_images_is_refused(source, message, http):
    with pytest.raises(ValueError, match=message):
        vllm_image_embeds(source, http=http)


def test_the_file_of_a_video_with_one_grid_frame_is_refused(tmp_path):
    timestamps_only = Origin(timestamps=torch.tensor([0.0, 0.5]))
    save_output(tmp_path / "a", replace(result(grids=[[1, 2, 2]]), origins=(timestamps_only,)))
    with pytest.raises(ValueError, match="is a video"):
        vllm_image_embeds(tmp_path / "a")


def videos(model_type):
    """A result that holds two timed videos, of three frames and of six."""
    times = torch.tensor([0.0, 1.0, 3.0]).double(), torch.arange(6.0).double() / 4
    origins = Origin("video", times[0], 4.5), Origin("video", times[1], 1.5)
    return replace(result(grids=[[2, 2, 2], [3, 2, 4]]), model_type=model_type, origins=origins)


@pytest.mark.parametrize(
    ("model_type", "times"),
    [
        ("qwen2_vl", {}),
        ("qwen2_5_vl", {"second_per_grid_ts": [3.0, 0.5]}),
        ("qwen3_5", {"timestamps": [[0.5, 3.0], [0.125, 0.625, 1.125]]}),
    ],
)
def test_videos_carry_the_times_that_their_model_needs(model_type, times):
    given = vllm_video_embeds(out := videos(model_type))
    assert torch.equal(given.pop("video_embeds"), torch.cat([out.embeddings, *out.deepstack], 1))
    wanted = {"video_grid_thw": out.grid_thw.tolist(), **times}
    assert {name: [item.tolist() for item in items] for name, items in given.items()} == wanted
    parts = [part["video_embeds"] for part in vllm_video_embeds(out, http=True)]
    assert {name: [decoded(part[name]).tolist() for part in parts] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (replace(result(), origins=(Origin("image"),) * 2), "item 0 is an image"),
        (replace(videos("qwen3_vl"), origins=()), "video 0 has no timestamps"),
        ([videos("qwen3_vl"), videos("qwen3_5")], "different models"),
        ([], "no videos"),
    ],
)
def test_what_is_not_one_models_timed_videos_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        vllm_video_embeds(source)


def test_a_picture_is_told_from_a_result_by_its_content(tmp_path):
    save_output(tmp_path / "a.png", result())
    assert vllm_image_embeds(tmp_path / "a.png")["image_grid_thw"].tolist() == GRIDS
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png is a picture"):
        vllm_image_embeds(tmp_path / "a.png")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(OSError, match="absent"):
        vllm_image_embeds(tmp_path / "absent")


def test_videos_of_an_unnamed_model_carry_both_kinds_of_times():
    given = vllm_video_embeds(videos(None))
    assert given["second_per_grid_ts"].tolist() == [3.0, 0.5]
    assert [times.tolist() for times in given["timestamps"]] == [[0.5, 3.0], [0.125, 0.625, 1.125]]


def test_a_video_of_one_frame_needs_no_duration():
    origins = (Origin("video", torch.zeros(1, dtype=torch.float64)),)
    video = replace(result(grids=[[1, 2, 2]]), model_type="qwen2_5_vl", origins=origins)
    (seconds,) = vllm_video_embeds(video)["second_per_grid_ts"].tolist()
    assert 0 * seconds == 0  # the position in time of its only group

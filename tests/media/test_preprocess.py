import io
import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mm_encoder_graphs import CaptureConfig, VisionEncoder
from mm_encoder_graphs.adapters import adapter_for
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.engine.buffers import as_patches
from mm_encoder_graphs.kernels.pixels import write_pixels_reference
from mm_encoder_graphs.media.preprocess import Preprocessor
from mm_encoder_graphs.media.resizing import Resizer
from tests.support.models import FAMILIES, assert_matches, expected

each_family = pytest.mark.parametrize("family", FAMILIES)
# Photographs that scikit-image ships: by Stefan van der Walt and Rachel Michetti, both CC0.
PHOTOGRAPHS = [str(files("skimage") / "data" / name) for name in ("chelsea.png", "coffee.png")]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)


def published_processors(family):
    if family == "qwen3_vl":
        common = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        return (
            transformers.Qwen2VLImageProcessor(size=pixel_range(65536, 16777216), **common),
            transformers.Qwen3VLVideoProcessor(size=pixel_range(4096, 25165824), **common),
        )
    size = pixel_range(3136, 1003520 if family == "qwen2_vl" else 12845056)
    return transformers.Qwen2VLImageProcessor(size=size), transformers.Qwen2VLVideoProcessor()


def pixel_range(low, high):
    return {"shortest_edge": low, "longest_edge": high}


def process_video(processor, video):
    batch = processor(
        [video], do_sample_frames=False, input_data_format="channels_last", return_tensors="pt"
    )
    return batch["pixel_values_videos"], batch["video_grid_thw"]


def assert_same_patches(preprocessor, prepared, pixels, grid_thw):
    assert [list(prepared.grid)] == grid_thw.tolist()
    table, ours = preprocessor.normalisation(prepared.is_video), torch.empty_like(pixels)
    spec = preprocessor.resizer("image").spec
    write_pixels_reference(as_patches(prepared.frames, spec), table, ours)
    assert torch.equal(ours, pixels)


@each_family
@settings(max_examples=12)
@given(height=st.integers(8, 1300), width=st.integers(8, 1100))
def test_images_equal_the_processors_to_the_bit(family, height, width):
    preprocessor, image = (
        Preprocessor(adapter_for(family, {})),
        Image.fromarray(noise(height, width)),
    )
    batch = published_processors(family)[0](image, return_tensors="pt")
    prepared = preprocessor.prepare_image(image)
    assert_same_patches(preprocessor, prepared, batch["pixel_values"], batch["image_grid_thw"])


@each_family
@settings(max_examples=8)
@given(frames=st.integers(2, 7), height=st.integers(10, 300), width=st.integers(10, 300))
def test_videos_equal_the_processors_to_the_bit(family, frames, height, width):
    preprocessor, video = Preprocessor(adapter_for(family, {})), noise(frames, height, width)
    theirs = process_video(published_processors(family)[1], video)
    assert_same_patches(preprocessor, preprocessor.prepare_videos([video])[0], *theirs)


@each_family
def test_a_video_of_one_frame_is_that_frame_twice(family):
    preprocessor, frame = Preprocessor(adapter_for(family, {})), noise(1, 50, 90)
    theirs = process_video(published_processors(family)[1], frame.repeat(2, 0))
    assert_same_patches(preprocessor, preprocessor.prepare_videos([frame])[0], *theirs)


@pytest.fixture
def small_pictures(checkpoint, tmp_path):
    """A checkpoint whose images and videos have their own sizes and normalisation."""

    def make(family):
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
        image, video = published_processors(family)
        image.size = type(image.size)(**pixel_range(3136, 8000))
        video.size = type(video.size)(**pixel_range(3136, 20000))
        video.image_mean = (0.2, 0.4, 0.6)
        for processor in (image, video):
            processor.save_pretrained(folder)
        return folder, image, video

    return make


@pytest.mark.parametrize(
    "family",
    [FAMILIES[-1], *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FAMILIES[:-1])],
)
def test_photographs_through_triton_under_a_graph(small_pictures, target, family):
    folder, processor, _ = small_pictures(family)
    config = CaptureConfig(token_budgets=[18], recorder=target[1])
    with VisionEncoder.from_pretrained(folder, target[0], "fp32", "triton", config) as encoder:
        out = encoder.encode_images(PHOTOGRAPHS)
    batch = processor([Image.open(path) for path in PHOTOGRAPHS], return_tensors="pt")
    assert_matches(out, expected(family, batch["pixel_values"], batch["image_grid_thw"]))
    assert (encoder.stats().replays, encoder.stats().eager_items) == (1, 0)


@each_family
def test_videos_across_replays_use_the_video_settings(small_pictures, target, family):
    folder, _, processor = small_pictures(family)
    videos = [noise(7, 90, 130), noise(2, 60, 60)]
    config = CaptureConfig(
        token_budgets=[4, 15] if family != "qwen3_vl" else [4], recorder=target[1]
    )
    with VisionEncoder.from_pretrained(folder, target[0], "fp32", capture=config) as encoder:
        outs = encoder.encode_videos(videos).split()
    for out, video in zip(outs, videos, strict=True):
        assert_matches(out, expected(family, *process_video(processor, video)))
    assert encoder.stats().replays >= 2
    assert encoder.stats().eager_items == 0


def test_every_form_of_an_image_gives_one_result(make_encoder, tmp_path):
    encoder, array = make_encoder("qwen2_vl", token_budgets=[8]), noise(56, 84)
    Image.fromarray(array).save(path := tmp_path / "picture.png")
    wanted = encoder.encode_images([array]).embeddings
    flipped_twice = array[:, ::-1].copy()[:, ::-1]
    for image in (path, str(path), Image.open(path), torch.from_numpy(array), flipped_twice):
        for images in (image, [image], iter([image]), encoder.prepare_images([image])):
            assert torch.equal(encoder.encode_images(images).embeddings, wanted)
    assert encoder.encode_images(np.stack([array, array])).grid_thw.tolist() == [[1, 4, 6]] * 2

    prepared = encoder.prepare_images([array])
    array[:] = 0
    assert torch.equal(encoder.encode_images(prepared).embeddings, wanted)


def test_bad_pictures_name_their_item(make_encoder):
    encoder, good = make_encoder("qwen2_vl", token_budgets=[8]), noise(56, 56)
    foreign = make_encoder("qwen3_vl", recorder="none").prepare_images([good])[0]
    for bad, message in [
        (good.astype(np.float32), "uint8"),
        (noise(1, 201), "aspect ratio"),
        (np.broadcast_to(good[:1, :1], (20000, 20000, 3)), "over the limit"),
        (foreign, "other patches"),
    ]:
        with pytest.raises(ValueError, match=f"item 1.* {message}"):
            encoder.encode_images([good, bad])
    with pytest.raises(ValueError, match="item 0: the video has no frames"):
        encoder.encode_videos([noise(0, 56, 56)])


@each_family
@pytest.mark.parametrize(("low", "high"), [(None, 40000), (200000, None), (50000, 90000)])
@pytest.mark.parametrize("size", [(60, 90), (900, 700)])
def test_pixel_limits_bound_images_and_each_video_frame(family, low, high, size):
    preprocessor = Preprocessor(adapter_for(family, {}), min_pixels=low, max_pixels=high)
    image, video = (
        preprocessor.prepare_image(noise(*size)),
        preprocessor.prepare_videos([noise(4, *size)])[0],
    )
    for prepared in (image, video):
        pixels = prepared.frames.shape[2] * prepared.frames.shape[3]
        assert (low or 0) <= pixels
        # transformers rounds each side up to a whole token when it enlarges a picture.
        assert high is None or pixels <= (high if size[0] * size[1] > high else 1.4 * high)


def test_a_frame_over_the_token_limit_is_refused_before_it_is_resized(monkeypatch):
    monkeypatch.setattr(Resizer, "_resize", lambda *_: pytest.fail("it was resized"))
    preprocessor = Preprocessor(adapter_for("qwen2_vl", {}), min_pixels=10**11)
    with pytest.raises(ValueError, match="tokens in one frame is over the limit"):
        preprocessor.prepare_image(noise(8, 8))


def test_with_resizing_off_only_a_picture_that_fits_the_grid_stays():
    preprocessor = Preprocessor(adapter_for("qwen2_vl", {}), {"do_resize": False})
    batch = transformers.Qwen2VLImageProcessor(do_resize=False)(noise(28, 84), return_tensors="pt")
    assert_same_patches(preprocessor, preprocessor.prepare_image(noise(28, 84)), *batch.values())
    resizing = Preprocessor(adapter_for("qwen2_vl", {}), {"do_resize": True})
    for picture, bound in (
        (noise(42, 56), {}),
        (noise(300, 400), {}),
        (noise(280, 280), {"max_pixels": 5000}),
    ):
        ours, wanted = (
            each.prepare_images([picture], **bound)[0] for each in (preprocessor, resizing)
        )
        assert torch.equal(ours.frames, wanted.frames)


@pytest.mark.parametrize(
    ("model", "size", "max_pixels"),
    [
        ("qwen2.5-vl-3b", (431, 697), 50_000),
        ("qwen2.5-vl-3b", (56, 84), None),
        ("qwen3-vl-2b", (40, 697), None),
        ("qwen3-vl-2b", (1, 50), None),
        ("smolvlm-256m", (431, 697), 512 * 512),
        ("siglip-base-224", (431, 697), None),
    ],
)
def test_a_jpeg_that_is_resized_with_its_padding_gives_the_same_pixels(
    monkeypatch, model, size, max_pixels
):
    monkeypatch.setattr("mm_encoder_graphs.media.images._LARGE_PIXELS", 1)
    Image.fromarray(noise(*size)).save(file := io.BytesIO(), "JPEG")
    prepare = open_checkpoint(f"random:{model}").preprocessor().prepare_images
    ours, plain = prepare([file.getvalue(), Image.open(file)], max_pixels=max_pixels)
    assert torch.equal(ours.frames, plain.frames)
    assert ours.frames.stride() == plain.frames.stride()

"""Animated pictures, and vLLM's URLs of JPEG frames, are videos."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageSequence, features

from mm_encoder_graphs import load_output, pages
from tests.support.media_files import clip, read_report
from tests.support.media_jobs import MODEL_TYPE, encode
from tests.support.videos import QWEN2, QWEN3, assert_shows, preprocessor

FORMATS = ["GIF", "PNG", "WEBP", *["AVIF"] * ("avif" in features.get_supported_modules())]


def animation(format, delays, frames=None, **options):
    frames = clip(len(delays)) if frames is None else frames
    first, *others = map(Image.fromarray, frames)
    file = io.BytesIO()
    first.save(file, format, save_all=True, append_images=others, duration=delays, **options)
    return file.getvalue()


def composed(data):
    return [frame.copy() for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data)))]


@pytest.mark.parametrize("format", FORMATS)
def test_frames_are_pillows_at_their_own_times(format):
    frames = np.zeros((8, 32, 48, 4), np.uint8)
    for index, frame in enumerate(frames):  # only a part changes, and the rest is transparent
        frame[8:16, 4 * index : 4 * index + 8] = (250, 30 * index, 0, 255)
    data = animation(format, delays := [100, 100, 200, 100, 900, 100, 300, 200], frames)
    [video] = preprocessor(QWEN2).prepare_videos([data], fps=10)
    assert_shows(video, composed(data))
    assert video.origin.timestamps.tolist() == pytest.approx(np.cumsum([0, *delays[:-1]]) / 1000)
    assert video.origin.duration == pytest.approx(2)
    [sampled] = preprocessor(QWEN2).prepare_videos([data])
    assert_shows(sampled, [composed(data)[index] for index in (0, 4, 4, 6)])
    assert sampled.origin.timestamps.tolist() == pytest.approx([0, 0.5, 1, 1.5])


@pytest.mark.parametrize("delay", [0, 10, 100])
def test_a_gif_is_sampled_as_a_video_file_at_the_rate_that_browsers_show(delay):
    data = animation("GIF", [delay] * 31)
    [video] = preprocessor(QWEN3).prepare_videos([data])
    assert_shows(video, composed(data)[::6], QWEN3)
    assert video.origin.timestamps.tolist() == pytest.approx(np.arange(6) * 0.6)


def test_a_pngs_fallback_picture_is_no_frame():
    data = animation("PNG", [500] * 4, clip(5), default_image=True)
    assert_shows(preprocessor(QWEN2).prepare_videos([data])[0], clip(5)[1:])


@pytest.mark.parametrize("format", FORMATS)
def test_an_animation_is_not_a_picture_and_a_cut_one_is_no_video(format):
    data = animation(format, [100] * 4)
    for given in (data, *pages(data)):
        with pytest.raises(ValueError, match=r"an animation.*encode_videos takes it"):
            preprocessor(QWEN2).prepare_images([given])
    with pytest.raises(ValueError, match="cut short"):
        preprocessor(QWEN2).prepare_videos(data[: len(data) * 2 // 3])


def test_encode_takes_an_animation_as_a_video_where_the_model_does(checkpoint, tmp_path):
    (gif := tmp_path / "a.gif").write_bytes(animation("GIF", [500] * 8))
    assert encode(checkpoint(MODEL_TYPE), gif, "--max-pixels=4000", out=tmp_path / "out") == 0
    stored = load_output(tmp_path / "out/a.gif.safetensors")
    assert (stored.metadata["kind"], len(stored.timestamps)) == ("video", 8)
    assert encode(checkpoint("siglip"), gif, out=tmp_path / "other") == 1
    assert "images only" in read_report(tmp_path / "other/failures.jsonl")[str(gif)]


@pytest.mark.parametrize("count", [1, 5])
def test_a_url_of_jpeg_frames_is_the_list_of_them(count):
    files = [io.BytesIO() for _ in range(count)]
    for frame, file in zip(clip(count), files, strict=True):
        Image.fromarray(frame).save(file, "JPEG")
    url = "data:video/jpeg;base64," + ",".join(
        base64.b64encode(f.getvalue()).decode() for f in files
    )
    [video] = preprocessor(QWEN2).prepare_videos(url, frame_rate=2)
    assert_shows(video, files)
    assert video.origin.duration == count / 2
    with pytest.raises(ValueError, match="encode_videos takes it"):
        preprocessor(QWEN2).prepare_images(url)
    with pytest.raises(ValueError, match=f"frame {count}: "):
        preprocessor(QWEN2).prepare_videos(f"{url},AAAA")

"""`start` and `end` give a window's frames, with the whole video's times, at the window's cost."""

from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from mm_encoder_graphs.integrations.results import seconds_per_frame
from mm_encoder_graphs.media import video_probe, videos
from mm_encoder_graphs.media.key_frames import CannotSeek
from tests.support.media_files import clip, write_video
from tests.support.videos import (
    FRAMES,
    OPEN_GOP,
    QWEN2,
    QWEN3,
    assert_shows,
    decode_all,
    fed_packets,
    preprocessor,
    read,
    remux,
    rewrite,
    write,
)

WINDOWS = [(0, 2), (0.5, 1.5), (1.1, 2), (4, 8), (4.39, 4.41), (6.55, 7.1), (8, None), (9, 100)]


def frames_and_times(av, path):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    times = np.array([frame.time - frames[0].time for frame in frames])
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), times


def assert_windows_are_right(av, path, windows=WINDOWS):
    """Each equals the window's own frames, given already decoded."""
    frames, times = frames_and_times(av, path)
    for start, end in windows:
        inside = (times > start - 1e-4) & (times < (end or np.inf) - 1e-4)
        for model, fps in (QWEN2, 4), (QWEN3, 3):
            video = read(path, model, fps=fps, start=start, end=end)
            [own] = preprocessor(model).prepare_videos([frames[inside]], frame_rate=25, fps=fps)
            assert torch.equal(video.frames, own.frames)
            indices = (25 * own.origin.timestamps.numpy()).round().astype(int)
            assert video.origin.timestamps.tolist() == times[inside][indices].tolist()
            assert video.origin.duration == pytest.approx(own.origin.duration)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("matroska", "libx264", {}),
        ("mpegts", "libx264", {}),
        ("mp4", "libx264", OPEN_GOP),
        ("mp4", "libx265", {}),
        ("webm", "libvpx-vp9", {}),
        ("avi", "mjpeg", {}),
    ],
)
def test_a_window_is_sampled_as_a_clip_of_its_own(av, path, format, codec, options):
    assert_windows_are_right(av, write(av, path, format, codec, options))


@pytest.mark.parametrize(
    ("format", "keep", "shift"),
    [("mp4", slice(None), -0.9), ("matroska", slice(None), 50), ("matroska", slice(3, None), 0)],
    ids=["edit list", "late clock", "no first key frame"],
)
def test_times_count_from_the_first_frame_that_is_shown(av, path, format, keep, shift):
    edited = remux(av, write(av, path), path.with_name("edited"), format, keep, shift)
    assert_windows_are_right(av, edited, WINDOWS[:4])


def test_packets_that_show_no_frame_shift_no_window(av, path):
    def hide(packets):
        for number in range(200, 216, 3):
            data = bytearray(bytes(shown := packets[number]))
            data[0] &= ~0x10  # show_frame
            packets[number] = hidden = av.Packet(bytes(data))
            hidden.pts, hidden.dts, hidden.time_base = shown.pts, shown.dts, shown.time_base
        return packets

    edited = rewrite(av, [write(av, path, "webm", "libvpx")], path.with_name("a"), hide, "webm")
    frames, times = frames_and_times(av, edited)
    assert len(frames) == FRAMES - 6
    for start, end in (4, 4.4), (9.2, 9.6):
        inside = (times > start - 1e-4) & (times < end - 1e-4)
        video = read(edited, start=start, end=end, fps=25)
        assert_shows(video, frames[inside])
        assert video.origin.timestamps.tolist() == times[inside].tolist()


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("matroska", "libx264"), ("mp4", "libx265"), ("webm", "libvpx-vp9")],
)
@pytest.mark.parametrize("start", [0, 4.2, 8.5])
def test_only_packets_near_the_window_are_probed_or_decoded(av, path, format, codec, start):
    write(av, path, format, codec)
    add = mock.patch.object(
        video_probe.Probe, "add", autospec=True, side_effect=video_probe.Probe.add
    )
    with add as probed, fed_packets() as fed:
        read(path, fps=4, start=start, end=start + 1)
    assert 25 <= probed.call_count <= 90
    assert 4 <= len(fed) <= 45


def test_headers_that_came_before_the_window_still_apply(av, path):
    """One key frame carries other parameter sets, and the later ones rely on them."""
    sources = [write(av, path, length=44)]
    for repeat in "10":
        options = {"x264-params": f"chroma-qp-offset=12:repeat-headers={repeat}"}
        sources.append(write(av, path.with_name(repeat), options=options, seed=1))

    def join(first, with_headers, without):
        tail = [with_headers[0], *without[1:]]
        for packet in tail:
            shift = round(44 / 25 / packet.time_base)
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return first + tail

    assert_windows_are_right(av, rewrite(av, sources, path.with_name("joined"), join), [(7, 9)])


@pytest.mark.parametrize("probes_all", [False, True])
def test_a_slide_that_is_on_screen_at_the_start_belongs_to_the_window(
    path, monkeypatch, probes_all
):
    if probes_all:
        monkeypatch.setattr(videos, "probe_window", mock.Mock(side_effect=CannotSeek))
    slides = clip(5)
    write_video(path, slides, times=[0, 3000, 10_000, 10_100, 20_000])
    video = read(path, fps=1, start=8, end=12)
    assert_shows(video, slides[[1, 1, 2, 3]])
    assert video.origin.timestamps.tolist() == pytest.approx([8, 9, 10, 10.1], abs=0.002)
    assert video.origin.duration == pytest.approx(4)
    still = read(path, fps=1, start=4, end=9)
    assert_shows(still, slides[[1]])
    assert still.origin.timestamps.tolist() == [4]


def test_windows_that_touch_share_no_frame_and_lose_none(av, path):
    write_video(path, clip(40), 30, format="matroska")  # whose times are whole milliseconds
    edges = [0, 1 / 3, 0.5, 2 / 3, 1.01, None]
    parts = [read(path, QWEN3, fps=99, start=a, end=b) for a, b in pairwise(edges)]
    joined = torch.cat([part.origin.timestamps for part in parts])
    assert joined.tolist() == frames_and_times(av, path)[1].tolist()


def test_a_window_over_the_whole_video_changes_nothing(av, path):
    whole, window = read(write(av, path), fps=2), read(path, fps=2, start=0, end=1000)
    assert torch.equal(window.frames, whole.frames)
    assert torch.equal(window.origin.timestamps, whole.origin.timestamps)
    assert window.origin.duration == whole.origin.duration


def test_decoded_frames_and_animations(tmp_path):
    frames, prepare = clip(20), preprocessor(QWEN2).prepare_videos
    first, *others = map(Image.fromarray, frames)
    first.save(path := tmp_path / "a.png", save_all=True, append_images=others, duration=200)
    for video in prepare([frames, path], frame_rate=[5, None], fps=5, start=1, end=1.8):
        assert_shows(video, frames[5:9])
        assert video.origin.timestamps.tolist() == pytest.approx([1, 1.2, 1.4, 1.6])


def test_the_result_has_the_windows_sampling_interval(av, path, make_encoder):
    encoder = make_encoder("qwen2_5_vl", recorder="none")
    out = encoder.encode_videos(write(av, path), fps=2, start=4, end=8, max_pixels=6000)
    assert (len(out.timestamps), out.timestamps[0].item()) == (8, pytest.approx(4))
    assert seconds_per_frame(out, 0) == pytest.approx(0.5)


def test_a_file_that_is_cut_short_within_the_window_is_refused(av, path):
    data = write(av, path, "matroska").read_bytes()
    whole = read(path, start=1.5, end=2)
    path.write_bytes(data[: len(data) * 2 // 3])
    assert torch.equal(read(path, start=1.5, end=2).frames, whole.frames)
    with pytest.raises(ValueError, match="cut short"):
        read(path, start=4, end=9)


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"start": -1}, "start must be a number of seconds"),
        ({"start": "0:08"}, "start must be a number of seconds"),
        ({"end": float("nan")}, "end must be a number of seconds"),
        ({"end": True}, "end must be a number of seconds"),
        ({"end": 0}, "end = 0 must be after start = 0"),
        ({"start": 5, "end": 5}, "end = 5 must be after start = 5"),
        ({"start": FRAMES / 25}, "start = 9.6 is not before the video's end, at 9.600 s"),
        ({"start": 1e9}, "is not before the video's end, at 9.600 s"),
    ],
)
def test_a_bad_window_is_refused(av, path, window, message):
    with pytest.raises(ValueError, match=message):
        preprocessor(QWEN2).prepare_videos(write(av, path), **window)


def test_a_window_needs_times(av, path):
    prepare = preprocessor(QWEN2).prepare_videos
    with pytest.raises(ValueError, match="start and end need the rate"):
        prepare([decode_all(av, write(av, path, length=4))], end=1)
    with pytest.raises(ValueError, match="already prepared, so start cannot apply"):
        prepare(prepare(path), start=0.1)

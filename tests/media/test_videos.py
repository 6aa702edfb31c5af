import os
import socket
import sys
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs.media import limits, video_files, videos
from mm_encoder_graphs.media.formats import NotMediaError
from mm_encoder_graphs.media.sampling import Sampling
from tests.support.media_files import clip, write_video
from tests.support.videos import QWEN2, QWEN3, assert_shows, decode_all, preprocessor, read, remux


@pytest.mark.parametrize("model", [QWEN2, QWEN3])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_very_short_videos(path, model, count):
    video = read(write_video(path, clip(count)), model)
    assert_shows(video, clip(count), model)
    assert video.origin.timestamps.tolist() == pytest.approx([0, 0.1, 0.2][:count])


@pytest.mark.parametrize(
    ("model", "sampling", "indices"),
    [
        (QWEN2, {"fps": None}, [0, 5, 10, 15, 20, 25]),
        (QWEN2, {"fps": 1000}, list(range(30))),
        (QWEN2, {"fps": 2}, [0, 5, 10, 15, 20, 25]),
        (QWEN2, {"max_frames": 5}, [0, 7, 15, 23]),
        (QWEN2, {"max_frames": 1}, [0]),
        (QWEN3, {}, [0, 6, 12, 18, 24, 30]),
        (QWEN3, {"fps": 2.5}, [0, 5, 10, 15, 20, 25, 30]),
        (QWEN3, {"fps": 1000}, list(range(31))),
        (QWEN3, {"max_frames": 3}, [0, 15, 30]),
    ],
)
def test_sampling(path, model, sampling, indices):
    video = read(write_video(path, clip(31)), model, **sampling)
    assert_shows(video, clip(31)[indices], model)
    assert video.origin.timestamps.tolist() == pytest.approx([index / 10 for index in indices])


@pytest.mark.parametrize("model", [QWEN2, QWEN3])
@given(
    total=st.integers(1, 200_000) | st.integers(1, 12),
    rate=st.floats(0.1, 240),
    fps=st.none() | st.floats(0.01, 100),
    most=st.none() | st.integers(1, 900),
)
def test_samples_are_distinct_in_range_and_the_processors_own(model, total, rate, fps, most):
    processor = preprocessor(model).video_processor
    indices = Sampling(fps, most).indices(processor, total, rate)
    assert indices == sorted(set(indices))
    assert 0 == indices[0] <= indices[-1] < total
    assert len(indices) <= (most or 768)
    if fps is not None and most is None and total > 1:
        stock = processor.sample_frames(VideoMetadata(total, rate), fps=fps).tolist()
        assert indices == [index for index in stock if index < total][:768]


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("matroska", "libx264"),
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("flv", "libx264"),
        ("mpegts", "libx264"),
        ("mpeg", "mpeg2video"),
        ("asf", "wmv2"),
        ("ogg", "libvpx"),
    ],
)
def test_containers(path, av, format, codec):
    drifting = np.stack([np.roll(clip(1)[0], step, 1) for step in range(24)])  # gives B-frames
    video = read(write_video(path, drifting, 25, format=format, codec=codec))
    assert_shows(video, decode_all(av, path))
    assert video.origin.timestamps.tolist() == pytest.approx([index / 25 for index in range(24)])


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_variable_rate_keeps_the_true_times(path, format):
    times = [500, 520, 540, 560, 1500, 2500, 2540, 4000]
    write_video(path, clip(8), 30, format=format, times=times)
    assert read(path).origin.timestamps.tolist() == pytest.approx([(t - 500) / 1000 for t in times])
    video = read(path, fps=2)  # what is on screen at each sixth of its length
    assert_shows(video, clip(8)[[0, 3, 4, 4, 6, 6]])
    wanted = [0, 0.06, 1, 1.76, 2.04, 2.93]
    assert video.origin.timestamps.tolist() == pytest.approx(wanted, abs=0.02)
    assert video.origin.duration == pytest.approx(3.52, abs=0.02)
    assert_shows(read(path, fps=50), clip(8))


def test_every_slide_of_a_slow_clip_is_kept(path):
    write_video(path, clip(5), 30, times=[0, 5000, 10_000, 15_000, 20_000])
    assert_shows(read(path, fps=None), clip(5))


def test_a_last_frame_that_stays_on_screen_is_sampled_for_as_long(path, av):
    write_video(source := path.with_name("source"), clip(20))
    with av.open(str(source)) as given, av.open(str(path), "w", "mp4") as made:
        stream = made.add_stream_from_template(given.streams.video[0], opaque=True)
        packets = [packet for packet in given.demux() if packet.size]
        packets[-1].duration *= 81
        for packet in packets:
            packet.stream = stream
            made.mux(packet)
    video = read(path, fps=2)
    assert video.origin.duration == pytest.approx(10)
    assert_shows(video, clip(20)[[0, 5, 10, 15] + [19] * 16])


def test_two_first_frames_of_one_time_do_not_shift_the_others(path, av):
    write_video(source := path.with_name("source"), clip(6), 30, times=[0, 1, 66, 1000, 2000, 4000])
    with av.open(str(source)) as given, av.open(str(path), "w", "matroska") as made:
        stream = made.add_stream_from_template(given.streams.video[0], opaque=True)
        for number, packet in enumerate(packet for packet in given.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, *[packet.pts * (number > 1)] * 2
            made.mux(packet)
    assert read(path, fps=1).origin.timestamps.tolist() == pytest.approx([0, 1, 2, 3], abs=0.05)


@pytest.mark.parametrize("model", [QWEN2, QWEN3])
@pytest.mark.parametrize("fps", [1, 2, 4])
def test_a_screen_recording_is_sampled_evenly_in_time(path, model, fps):
    times = [round(n * 1000 / 30) for n in range(60)] + list(range(2000, 30_000, 1000))
    video = read(write_video(path, clip(88), 30, times=times), model, fps=fps)
    stamps = video.origin.timestamps.numpy()
    assert abs(len(stamps) - 29 * fps) <= 1
    assert np.abs(stamps - np.linspace(0, 29, len(stamps))).max() <= 1 + 1 / fps
    assert (np.diff(stamps) > 0).all()
    assert_shows(video, clip(88)[np.searchsorted(times, stamps * 1000 + 0.5) - 1], model)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation(path, av, turns, mirrored):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    write_video(path, clip(2), edit=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    shown = np.rot90(clip(2), turns, (1, 2))  # anticlockwise, and then mirrored
    assert_shows(read(path), shown[:, :, ::-1] if mirrored else shown)


def test_a_recording_that_starts_between_key_frames(path, av):
    write_video(path, clip(30), codec="libx264", format="mpegts")
    cut = remux(av, path, path.with_name("cut"), "mpegts", slice(3, None))
    decoded = decode_all(av, cut)
    assert len(decoded) < 27
    assert_shows(read(cut), decoded)


def test_frames_that_an_edit_list_hides_are_left_out(path, av):
    write_video(path, clip(10))
    trimmed = remux(av, path, path.with_name("trimmed"), "mp4", slice(None), shift=-0.4)
    assert_shows(read(trimmed), clip(10)[4:])


def write_sound(av, path, format, frames=0):
    with av.open(str(path), "w", format) as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        if frames:
            video = container.add_stream("mpeg4", 10, width=48, height=32)
            for picture in clip(frames):
                container.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(video.encode())
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux([*sound.encode(samples), *sound.encode()])
    return path


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_sound(path, av, format):
    assert len(read(write_sound(av, path, format, frames=4)).origin.timestamps) == 4
    with pytest.raises(NotMediaError, match="no video stream"):
        read(write_sound(av, path, format))


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.75])
@pytest.mark.parametrize(
    "options",
    [{}, {"movflags": "faststart"}, {"format": "matroska"}, {"format": "avi", "codec": "mpeg4"}],
    ids=["mp4", "streamable mp4", "matroska", "avi"],
)
def test_a_truncated_file_is_an_error(path, options, fraction):
    write_video(path, clip(40), **options)
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(ValueError, match="cut short"):
        read(path)


def test_damage_in_a_frame_is_an_error(path):
    data = bytearray(write_video(path, clip(20)).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 6000] = bytes(6000)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        read(path)


@pytest.mark.parametrize(("threads", "most"), [(1, 3), (3, 8)])
def test_full_size_frames_are_not_kept(path, monkeypatch, set_threads, threads, most):
    set_threads(threads)
    seen, most_alive, upright = [], [], video_files.FrameConverter.upright_rgb

    def watched(*arguments):
        picture = upright(*arguments)
        seen.append(weakref.ref(picture))
        most_alive.append(sum(ref() is not None for ref in seen))
        return picture

    monkeypatch.setattr(video_files.FrameConverter, "upright_rgb", watched)
    read(write_video(path, clip(40)), fps=5)
    assert len(seen) == 20
    assert max(most_alive) <= most


def test_an_oversized_video_is_refused_before_decoding(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    monkeypatch.setattr(videos, "_sample", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(ValueError, match="48×32 is over the limit"):
        read(write_video(path, clip(2)))


def test_a_read_can_be_stopped(path):
    stop = threading.Event()
    stop.set()
    with pytest.raises(InterruptedError):
        read(write_video(path, clip(2)), stop=stop)


def test_playlists_reach_no_address_and_no_other_file(path):
    write_video(path.with_name("other.mp4"), clip(2))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for name, text in {
            "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
            "a.mp4": "ffconcat version 1.0\nfile other.mp4\n",
        }.items():
            path.with_name(name).write_text(text)
            with pytest.raises(NotMediaError):
                read(path.with_name(name))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_without_pyav_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "a").write_bytes(b"\0\0\0\x18ftypisom")
    with pytest.raises(ValueError, match="pip install av, or the video extra"):
        read(tmp_path / "a")

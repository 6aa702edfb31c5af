"""A video gives the same frames, or the same error, on any number of threads."""

import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch

from mm_encoder_graphs.media.resizing import Resizer
from mm_encoder_graphs.media.video_decoder import VideoDecoder
from tests.support.media_files import clip, noise, write_video
from tests.support.videos import QWEN2, preprocessor, read, write


def outcome(path, **sampling):
    try:
        return read(path, **sampling).frames.numpy().tobytes()
    except ValueError as error:
        return str(error)


def damaged(path, data, at, junk):
    path.write_bytes(data[:at] + junk + data[at + len(junk) :])
    return path


@pytest.mark.parametrize(
    "options", [{}, {"bf": "0"}, {"x264-params": "open-gop=1"}], ids=["b", "p", "open"]
)
def test_damaged_h264_is_refused_on_any_number_of_threads(av, path, set_threads, options):
    def edit(stream):
        stream.options = {"g": "5", "preset": "veryfast", "b_strategy": "0"} | options

    frames = noise(0, 12, 20).repeat(16, 0).repeat(16, 1) // 2 + clip(13, 192, 320)[..., :1] // 6
    data = write_video(path, frames, codec="libx264", edit=edit).read_bytes()
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux() if packet.size > 60]
    generator, refused = np.random.default_rng(0), 0
    for start, size in spans:
        damaged(path, data, start + generator.integers(20, size // 2), bytes(16))
        found = [set_threads(threads) or outcome(path) for threads in (1, 4)]
        assert found[0] == found[1]
        refused += "damaged" in str(found[0])
    assert refused > len(spans) / 2


@pytest.mark.parametrize("from_the_end", [2, 3, 6])
@pytest.mark.parametrize("codec", ["libx265", "libvpx-vp9"])
def test_an_error_among_the_last_frames_does_not_shorten_a_video(
    av, path, set_threads, codec, from_the_end
):
    data = write(av, path, "mp4", codec, length=30).read_bytes()
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux() if packet.size][-from_the_end]
    damaged(path, data, start, b"\x7f" * 4)
    found = {set_threads(threads) or outcome(path) for threads in (1, 2, 8)}
    assert len(found) == 1
    assert "damaged" in found.pop()


def test_h264_lets_a_frame_out_only_after_every_thread_has_had_another_packet(av, path):
    """The test above can pass without this, if no thread happens to overtake another."""
    if not hasattr(av.VideoCodecContext, "reorder_depth"):
        pytest.skip("this PyAV decodes H.264 on one thread")
    with av.open(str(write(av, path, options={"bf": "0"}, length=20))) as container:
        decoder = VideoDecoder(stream := container.streams.video[0], cores=2)
        decoder._context = context = mock.Mock(wraps=stream.codec_context)
        next(frames := decoder.frames(container.demux()))
        assert context.decode.call_count == 4 + 4  # any frame thread has the first four
        list(frames)
        assert context.decode.call_count == 20 + 4 + 1


def test_damage_in_a_later_frame_that_a_sample_refers_to_is_refused(av, path):
    options = {"crf": "5", "b_strategy": "0", "b-pyramid": "none"}
    data = write(av, path, options=options).read_bytes()
    with av.open(str(path)) as container:
        by_index = {round(25 * p.pts * p.time_base): p for p in container.demux() if p.size}
    sample, reference = by_index[112], by_index[114]
    assert reference.pos < sample.pos
    damaged(path, data, reference.pos + reference.size // 2, b"\xff" * 32)
    assert "damaged" in outcome(path, start=112 / 25, end=113 / 25)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(
    ("codec", "format"), [("libx264", "mp4"), ("libvpx-vp9", "webm"), ("mpeg2video", "mpegts")]
)
def test_the_decoder_follows_torchs_threads(
    av, path, monkeypatch, set_threads, codec, format, threads
):
    set_threads(threads)
    used, frames = set(), VideoDecoder.frames

    def watched(decoder, packets):
        used.add(decoder._context.thread_count)
        return frames(decoder, packets)

    monkeypatch.setattr(VideoDecoder, "frames", watched)
    read(write(av, path, format, codec, length=30), fps=2)
    is_limited = codec == "libx264" and not hasattr(av.VideoCodecContext, "reorder_depth")
    most = threads if threads == 1 or codec == "mpeg2video" else 2 * threads
    assert used == {1 if is_limited else most}


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_no_decoder_outlives_its_call(av, path, set_threads):
    """A forked child that collected one would wait for ever for its threads."""
    set_threads(8)
    data, errors = write(av, path, length=30).read_bytes(), []
    broken = damaged(path.with_name("broken"), data, len(data) // 8, b"\xff" * 400)
    long = write(av, path.with_name("long"))
    read(path, fps=2)
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/task"))
        for _ in range(5):
            read(path, fps=2)
            read(path, start=1.1)
            with pytest.raises(ValueError, match="damaged") as raised:
                preprocessor(QWEN2).prepare_videos([broken, broken, broken, long])
            errors.append(raised.value)
        assert len(os.listdir("/proc/self/task")) < before + 5
    finally:
        gc.enable()


def test_a_still_picture_is_resized_once_however_often_it_is_sampled(path, monkeypatch):
    resized, resize = [], Resizer._resize
    monkeypatch.setattr(Resizer, "_resize", lambda *given: resized.append(1) or resize(*given))
    video = read(write_video(path, clip(3), times=[0, 100, 10_000]), fps=2)
    assert len(video.origin.timestamps) == 20
    assert len(resized) <= 3


def test_videos_of_one_call_keep_their_order_and_their_first_error(av, path, set_threads):
    paths = [write(av, path.with_name(str(n)), seed=n, length=60 - 9 * n) for n in range(6)]
    given, prepare = [*paths, clip(5), list(clip(6))], preprocessor(QWEN2).prepare_videos
    together = prepare(given)
    with pytest.raises(ValueError, match=r"^item 2: the file is empty"):
        prepare([*paths[:2], b"", b"junk", *paths])
    set_threads(1)
    for found, wanted in zip(together, prepare(given), strict=True):
        assert torch.equal(found.frames, wanted.frames)

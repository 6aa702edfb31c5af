"""Sparse sampling gives exactly the frames of a full decode, whether or not it can seek."""

import os
from fractions import Fraction
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mm_encoder_graphs.media import video_files
from mm_encoder_graphs.media.sampling import Sampling
from mm_encoder_graphs.media.video_files.seek_index import CannotSeek, SeekIndex
from mm_encoder_graphs.media.video_files.seeking import _Decoder
from tests.support.media_files import noise, write_video
from tests.support.videos import QWEN2, QWEN3, assert_shows, decode_all, preprocessor, read, remux

FRAMES = 240
X265 = "keyint=11:scenecut=0:b-adapt=0:log-level=none:pools=none:frame-threads=1"
OPEN_GOP = {"x264-params": "open-gop=1:keyint=11:scenecut=0:b-adapt=0"}


def write(av, path, format="mp4", codec="libx264", options=None, seed=0, times=None, **muxing):
    """Writes a panning clip: all frames differ, yet encoders predict each from its neighbours."""
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV cannot write {codec}")

    def edit(stream):
        stream.options = {"g": "11", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
        stream.options |= {"x265-params": X265} if codec == "libx265" else {}
        stream.options |= options or {}
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"

    wide = noise(seed, 16, 16 + FRAMES).repeat(4, 0).repeat(4, 1)
    frames = [wide[:, step : step + 64].copy() for step in range(FRAMES)]
    return write_video(
        path, frames, 25, format=format, codec=codec, edit=edit, times=times, **muxing
    )


def sampled_by_seeking(av, path, monkeypatch, is_variable=False):
    """Checks the frames and their times, and says whether no full decode was needed."""
    full_decodes, decode = [], video_files._decode_all
    monkeypatch.setattr(
        video_files, "_decode_all", lambda *args: (full_decodes.append(1), decode(*args))[1]
    )
    cases = [(QWEN2, 4), (QWEN2, 6), (QWEN3, 2), (QWEN3, 5), (QWEN3, 7)]
    videos = [read(path, model, max_frames=most) for model, most in cases]
    used_seeking, frames = not full_decodes, decode_all(av, path)
    monkeypatch.setattr(SeekIndex, "add", lambda self, *_: self.disable())
    for video, (model, most) in zip(videos, cases, strict=True):
        processor = preprocessor(model).video_processor
        indices = Sampling(None, most).indices(processor, len(frames), 25)
        if is_variable:  # the frames on screen at the timestamps
            with av.open(str(path)) as container:
                times = np.array([frame.time for frame in container.decode()])
            indices = np.searchsorted(times - times[0], video.origin.timestamps.numpy() + 5e-4) - 1
        assert_shows(video, frames[indices], model)
        slow = read(path, model, max_frames=most).origin
        assert torch.equal(video.origin.timestamps, slow.timestamps)
        assert video.origin.duration == slow.duration
    return used_seeking


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        *((format, "libx264", {}) for format in ("mp4", "matroska", "mpegts", "flv")),
        *((format, "libx265", {}) for format in ("mp4", "mpegts")),
        ("mp4", "libx264", {"g": "1"}),
        ("avi", "libx264", {"bf": "0"}),
        ("webm", "libvpx", {"cpu-used": "8"}),
        ("webm", "libvpx-vp9", {"cpu-used": "8"}),
        ("mp4", "libsvtav1", {"preset": "11"}),
        ("avi", "mpeg4", {}),
        ("avi", "mjpeg", {}),
        ("mpegts", "mpeg2video", {"bf": "2"}),
    ],
)
def test_common_files_are_read_by_seeking(av, path, monkeypatch, format, codec, options):
    assert sampled_by_seeking(av, write(av, path, format, codec, options), monkeypatch)


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", OPEN_GOP),
        ("mp4", "libx264", {"intra-refresh": "1"}),
        ("mpegts", "libx264", {"flags": "+ildct"}),
        ("avi", "libx264", {"b_strategy": "0"}),
        ("avi", "mpeg4", {"bf": "2"}),
        ("asf", "wmv2", {}),
    ],
)
def test_files_that_are_unsafe_to_seek_are_decoded_in_full(
    av, path, monkeypatch, format, codec, options
):
    assert not sampled_by_seeking(av, write(av, path, format, codec, options), monkeypatch)


def test_a_variable_rate_and_an_edit_list(av, path, monkeypatch):
    times = np.random.default_rng(0).integers(10, 90, FRAMES).cumsum().tolist()
    write(av, path, times=times)
    trimmed = remux(av, path, path.with_name("trimmed"), "mp4", slice(None), shift=-0.9)
    assert len(decode_all(av, trimmed)) < FRAMES
    assert sampled_by_seeking(av, trimmed, monkeypatch, is_variable=True)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_recording_that_starts_anywhere(av, path, monkeypatch, codec):
    write(av, path, "mpegts", codec)
    cut = remux(av, path, path.with_name("cut"), "mpegts", slice(3, None))
    assert len(decode_all(av, cut)) < FRAMES - 3
    assert not sampled_by_seeking(av, cut, monkeypatch)


def rewrite(av, sources, target, edit):
    """Writes the packets that `edit` returns as one MP4 file. It gets a list for each source."""
    given = [av.open(str(source)) for source in sources]
    with av.open(str(target), "w", "mp4") as made:
        stream = made.add_stream_from_template(given[0].streams.video[0], opaque=True)
        for packet in edit(*([p for p in each.demux() if p.size] for each in given)):
            packet.stream = stream
            made.mux(packet)
    for each in given:
        each.close()
    return target


@pytest.mark.parametrize(("codec", "options"), [("libx264", OPEN_GOP), ("libx265", {})])
def test_open_gops_that_were_spliced(av, path, monkeypatch, codec, options):
    """The timestamps are continuous across the splice, so they do not reveal it."""

    def splice(first, second):
        keys = [number for number, packet in enumerate(first) if packet.is_keyframe]
        tail, shift = second[keys[6] :], first[keys[7]].dts - second[keys[6]].dts
        for packet in tail:
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return first[: keys[7]] + tail

    write(av, path, "mp4", codec, options)
    spliced = rewrite(av, [path, path], path.with_name("spliced"), splice)
    assert not sampled_by_seeking(av, spliced, monkeypatch)


def test_false_key_frame_flags_still_give_the_right_frames(av, path, monkeypatch):
    def flag_all(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    flagged = rewrite(av, [write(av, path, codec="mpeg4")], path.with_name("a"), flag_all)
    sampled_by_seeking(av, flagged, monkeypatch)


def test_headers_in_a_skipped_packet_still_count(av, path, monkeypatch):
    """The second half has other parameter sets, which only its first key frame carries."""
    other = write(av, path.with_name("b"), options={"crf": "35", "coder": "0"}, seed=1)
    with av.open(str(other)) as container:
        header = container.streams.video[0].codec_context.extradata
    sps_end = 8 + int.from_bytes(header[6:8])
    pps_end = sps_end + 3 + int.from_bytes(header[sps_end + 1 : sps_end + 3])
    sets = b"\0\0" + header[6:sps_end] + b"\0\0" + header[sps_end + 1 : pps_end]

    def join(first, second):
        key = av.Packet(sets + bytes(second[0]))
        key.pts, key.dts, key.time_base = second[0].pts, second[0].dts, second[0].time_base
        key.is_keyframe = True
        shift = int(Fraction(FRAMES, 25) / key.time_base)
        for packet in (key, *second[1:]):
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return [*first, key, *second[1:]]

    joined = rewrite(av, [write(av, path), other], path.with_name("joined"), join)
    assert sampled_by_seeking(av, joined, monkeypatch)


def test_few_frames_are_decoded(av, path, monkeypatch):
    decoded, decode = [], _Decoder._decode
    monkeypatch.setattr(
        _Decoder, "_decode", lambda self: (decoded.append(1) or frame for frame in decode(self))
    )
    read(write(av, path), max_frames=4)
    assert 4 <= len(decoded) <= FRAMES / 5


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv"])
def test_a_file_that_is_truncated_in_a_skipped_frame_is_refused(av, path, format):
    muxing = {"movflags": "faststart"} if format == "mp4" else {}
    write(av, path, format, options={"crf": "1"}, **muxing)
    with av.open(str(path)) as container:
        key = [packet for packet in container.demux() if packet.is_keyframe][-4]
    os.truncate(path, key.pos + key.size * 3 // 4)
    with pytest.raises(ValueError, match=r"cut short|damaged"):
        read(path, max_frames=4)


def test_a_file_that_ends_in_an_open_gops_leading_frame_is_refused(av, path):
    write(av, path, "mpegts", "mpeg2video", {"bf": "2", "qmax": "1", "qmin": "1"})
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux() if packet.size]
    leading = [b for a, b in pairwise(packets) if a.is_keyframe and b.pts < a.pts][-1]
    assert leading.size > 188
    os.truncate(path, leading.pos + 188)
    with pytest.raises(ValueError, match="damaged"):
        read(path, max_frames=4)


class Packet(bytes):
    size = property(len)


def index_of(codec, payloads):
    """A seek index of packets in display order, of which every tenth is a key frame."""
    context = SimpleNamespace(name=codec, extradata=b"", codec=SimpleNamespace(intra_only=False))
    index = SeekIndex(context)
    for number, payload in enumerate(payloads):
        packet = Packet(payload)
        packet.pts, packet.is_keyframe = number, number % 10 == 0
        index.add(number, packet)
    return index


@pytest.mark.parametrize(("codec", "hidden"), [("vp8", b"\1" * 40), ("mpeg4", b"\x10" * 7)])
def test_one_packet_that_may_show_nothing_rules_seeking_out(codec, hidden):
    shown = [b"\x10" * 40] * 100
    assert index_of(codec, shown).plan([0, 55])[1] == [(0, None), (55, (50, 50)), (99, (90, 90))]
    with pytest.raises(CannotSeek):
        index_of(codec, [*shown[:33], hidden, *shown[34:]]).plan([0, 55])


def test_dense_samples_are_decoded_in_full():
    index = index_of("vp9", [b"a"] * 100)
    assert index.plan([0, 55])[1] == [(0, None), (55, (50, 50)), (99, (90, 90))]
    with pytest.raises(CannotSeek):
        index.plan(list(range(0, 100, 3)))


def test_hevc_starts_no_later_than_its_last_parameter_sets():
    idr, parameter_set = b"\0\0\1\x26\1abc", b"\0\0\1\x42\1abc"
    payloads = [parameter_set * (number == 40) + idr for number in range(45)]
    payloads = [idr] * 200 + payloads + [idr] * 20
    assert index_of("hevc", payloads).plan([0, 25, 255])[1][1:3] == [
        (25, (20, 20)),
        (255, (240, 240)),
    ]

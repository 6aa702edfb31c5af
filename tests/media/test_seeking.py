"""Sparse sampling gives exactly the frames of a full decode, whether or not it can seek."""

import os
from itertools import count, pairwise
from threading import Event

import numpy as np
import pytest

from mm_encoder_graphs.media import seeking
from mm_encoder_graphs.media.sampling import Sampling
from mm_encoder_graphs.media.video_probe import probe_video
from tests.support.videos import (
    FRAMES,
    OPEN_GOP,
    QWEN2,
    QWEN3,
    X265,
    assert_shows,
    decode_all,
    decodes_in_full,
    fed_packets,
    preprocessor,
    read,
    remux,
    rewrite,
    write,
)


def sampled_by_seeking(av, path, is_variable=False):
    """Checks the frames and their times, and says whether no full decode was needed."""
    with av.open(str(path)) as container:
        frames = list(container.decode())
    times = np.array([frame.time - frames[0].time for frame in frames])
    with decodes_in_full() as full_decode:
        for model, most in (QWEN2, 6), (QWEN3, 7):
            video = read(path, model, max_frames=most)
            stamps = video.origin.timestamps.numpy()
            processor = preprocessor(model).video_processor
            indices = Sampling(None, most).indices(processor, len(frames), 25)
            if is_variable:  # the frames on screen at the timestamps
                order = np.argsort(times)  # a splice can put frames out of order
                indices = order[np.searchsorted(times[order], stamps + 5e-4) - 1]
            assert_shows(video, [frames[n].to_ndarray(format="rgb24") for n in indices], model)
            assert stamps.tolist() == sorted(times[indices])
    return not full_decode.called


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        *((format, "libx264", {}) for format in ("mp4", "matroska", "mpegts")),
        ("mp4", "libx265", {}),
        pytest.param("mpegts", "libx265", {}, marks=pytest.mark.exhaustive),
        ("mp4", "libx264", {"g": "1"}),
        ("avi", "libx264", {"bf": "0"}),
        ("webm", "libvpx", {}),
        ("webm", "libvpx-vp9", {}),
        ("mp4", "libsvtav1", {"preset": "11"}),
        ("avi", "mpeg4", {}),
        ("avi", "mjpeg", {}),
        ("mpegts", "mpeg2video", {"bf": "2"}),
        ("mpeg", "mpeg1video", {"qmax": "1", "qmin": "1"}),
    ],
)
def test_common_files_are_read_by_seeking(av, path, format, codec, options):
    assert sampled_by_seeking(av, write(av, path, format, codec, options))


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
def test_files_that_are_unsafe_to_seek_are_decoded_in_full(av, path, format, codec, options):
    assert not sampled_by_seeking(av, write(av, path, format, codec, options))


def test_a_variable_rate_and_an_edit_list(av, path):
    times = np.random.default_rng(0).integers(10, 90, FRAMES).cumsum().tolist()
    write(av, path, times=times)
    trimmed = remux(av, path, path.with_name("trimmed"), "mp4", slice(None), shift=-0.9)
    assert len(decode_all(av, trimmed)) < FRAMES
    assert sampled_by_seeking(av, trimmed, is_variable=True)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_recording_that_starts_anywhere(av, path, codec):
    write(av, path, "mpegts", codec)
    cut = remux(av, path, path.with_name("cut"), "mpegts", slice(3, None))
    assert len(decode_all(av, cut)) < FRAMES - 3
    assert not sampled_by_seeking(av, cut)


@pytest.mark.parametrize(("codec", "options"), [("libx264", OPEN_GOP), ("libx265", {})])
def test_open_gops_that_were_spliced(av, path, codec, options):
    """The packets' timestamps are continuous across the splice, so they do not reveal it."""

    def splice(first, second):
        keys = [number for number, packet in enumerate(first) if packet.is_keyframe]
        tail, shift = second[keys[6] :], first[keys[7]].dts - second[keys[6]].dts
        for packet in tail:
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return first[: keys[7]] + tail

    write(av, path, "mp4", codec, options)
    spliced = rewrite(av, [path, path], path.with_name("spliced"), splice)
    assert not sampled_by_seeking(av, spliced, is_variable=True)  # where frames were dropped


def test_false_key_frame_flags_still_give_the_right_frames(av, path):
    def flag_all(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    flagged = rewrite(av, [write(av, path, codec="mpeg4")], path.with_name("a"), flag_all)
    sampled_by_seeking(av, flagged)


@pytest.mark.parametrize(("codec", "own"), [("libx264", "cabac=0"), ("libx265", f"{X265}:ctu=16")])
def test_headers_that_one_key_frame_changes_are_not_skipped(av, path, codec, own):
    """The last three GOPs have other parameter sets, which only the first of them carries."""
    name = f"{codec.removeprefix('lib')}-params"
    sources = [write(av, path, codec=codec)]
    for repeat in "10":
        options = {name: f"{own}:repeat-headers={repeat}"}
        sources.append(write(av, path.with_name(repeat), "mp4", codec, options, 1, length=33))

    def join(first, with_headers, without):
        tail = [with_headers[0], *without[1:]]
        assert tail[0].size > without[0].size
        for packet in tail:
            shift = round(FRAMES / 25 / packet.time_base)
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
        return first + tail

    assert sampled_by_seeking(av, rewrite(av, sources, path.with_name("joined"), join))


def append_other_headers(av, flv):
    """Appends frames whose headers lie beside their packets. Without them, they decode wrongly."""
    colours = {"x264-params": "chroma-qp-offset=12"}
    other = write(av, flv.with_name("other"), "flv", options=colours, seed=1, length=66)
    tags, start = bytearray(other.read_bytes()[13:]), 0
    del tags[: 15 + int.from_bytes(tags[1:4])]  # the file's metadata
    while start < len(tags):  # a tag has its length at bytes 1 to 3, and then its time
        time = int.from_bytes(tags[start + 4 : start + 7]) + FRAMES * 40
        tags[start + 4 : start + 7] = time.to_bytes(3)
        start += 15 + int.from_bytes(tags[start + 1 : start + 4])
    flv.write_bytes(flv.read_bytes() + tags)
    return flv


def test_an_flv_file_is_read_by_seeking_unless_its_headers_change(av, path):
    assert sampled_by_seeking(av, write(av, path, "flv")) == hasattr(av.Packet, "has_sidedata")
    assert not sampled_by_seeking(av, append_other_headers(av, path))


def test_an_mp4s_second_sample_description_applies_after_an_early_landing(av, path, monkeypatch):
    flv = append_other_headers(av, write(av, path.with_name("flv"), "flv"))
    if remux(av, flv, path, "mp4", slice(None)).read_bytes().count(b"avcC") < 2:
        pytest.skip("this PyAV writes only one sample description")
    monkeypatch.setattr(seeking.KeyFrames, "_seek_time", lambda _, packet: packet.pts - 3000)
    assert sampled_by_seeking(av, path)


@pytest.mark.parametrize("codec", ["libvpx", "mpeg4"])
def test_one_packet_that_shows_nothing_rules_seeking_out(av, path, codec):
    def hide(packets):
        data = bytearray(bytes(shown := packets[57]))
        if codec == "libvpx":
            data[0] &= ~0x10  # show_frame
        else:
            data[5:] = [data[5] & 0xC0 | 0x0F]  # vop_coded, and nothing after it
        packets[57] = hidden = av.Packet(bytes(data))
        hidden.pts, hidden.dts, hidden.time_base = shown.pts, shown.dts, shown.time_base
        return packets

    write(av, path, "matroska", codec)
    edited = rewrite(av, [path], path.with_name("edited"), hide, "matroska")
    assert not sampled_by_seeking(av, edited, is_variable=True)


@pytest.mark.parametrize(("error", "is_usable"), [(-1000, True), (500, False)])
def test_a_seek_may_land_early_but_not_late(av, path, monkeypatch, error, is_usable):
    monkeypatch.setattr(seeking.KeyFrames, "_seek_time", lambda _, packet: packet.pts + error)
    assert sampled_by_seeking(av, write(av, path, "matroska")) == is_usable


def test_timestamps_that_a_seek_has_shifted_give_no_wrong_frames(av, path, monkeypatch):
    """FFmpeg does this in a program stream, where it infers most timestamps."""
    packets, seeks = seeking.packets, count()

    def shifted(*arguments):
        ticks = 40 if next(seeks) == 1 else 0  # one frame, after the first seek
        for packet in packets(*arguments):
            if packet.size:
                packet.pts += ticks
            yield packet

    monkeypatch.setattr(seeking, "packets", shifted)
    monkeypatch.setattr(seeking.KeyFrames, "_seek_time", lambda _, packet: packet.pts - 100)
    assert not sampled_by_seeking(av, write(av, path, "matroska", "mjpeg"))


def test_sparse_samples_need_few_packets(av, path):
    with fed_packets() as fed:
        read(write(av, path), max_frames=4)
    assert 4 <= len(fed) <= FRAMES / 4


B_FRAMES = {
    "pyramid": ("libx264", {"g": "250", "b_strategy": "0"}),
    "flat": ("libx264", {"g": "250", "b_strategy": "0", "b-pyramid": "none"}),
    "hevc": ("libx265", {"x265-params": f"{X265}:keyint=60"}),
    "layers": ("libx265", {"x265-params": f"{X265}:keyint=60:temporal-layers=3"}),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", B_FRAMES)
def test_frames_that_no_sample_depends_on_are_skipped(av, path, set_threads, kind, threads):
    set_threads(threads)
    frames = decode_all(av, write(av, path, "mp4", *B_FRAMES[kind]))
    with decodes_in_full() as full_decode, fed_packets() as fed:
        video = read(path, fps=2)
    assert_shows(video, frames[(25 * video.origin.timestamps).round().int()])
    assert not full_decode.called
    assert len(fed) < 0.7 * FRAMES


def test_hevc_keeps_a_frame_that_a_higher_layer_may_refer_to(av, path):
    def raise_a_layer(packets):
        data = bytearray(bytes(last := packets[-1]))
        data[5] += 1  # the first unit's temporal layer
        packets[-1] = raised = av.Packet(bytes(data))
        raised.pts, raised.dts, raised.time_base = last.pts, last.dts, last.time_base
        return packets

    def unreferenced(path):
        with open(path, "rb") as file:
            return probe_video(file, Event(), print).key_frames.unreferenced()

    assert len(unreferenced(write(av, path, "mp4", *B_FRAMES["hevc"]))) > FRAMES / 3
    assert len(unreferenced(rewrite(av, [path], path.with_name("raised"), raise_a_layer))) <= 1


@pytest.mark.parametrize("b_frames", ["1", "3"])
def test_invented_timestamps_show_even_if_only_key_frames_are_sampled(av, path, b_frames):
    def number_in_order(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = round(number / 25 / packet.time_base)
        return packets

    write(av, path, options={"bf": b_frames, "b_strategy": "0"})
    with open(rewrite(av, [path], path.with_name("numbered"), number_in_order), "rb") as file:
        key_frames = probe_video(file, Event(), print).key_frames
        with pytest.raises(seeking.CannotSeek):
            list(seeking.decode_by_seeking(file, key_frames, Event(), [0, 110], False))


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

"""Colour conversion, concatenated files, and warnings about content that is lost in decoding."""

import io
from threading import Event
from unittest.mock import Mock

import numpy as np
import pytest

from mm_encoder_graphs.media.video_files.frames import upright_rgb
from mm_encoder_graphs.media.video_files.probe import probe_video
from tests.support.media_files import clip, write_video
from tests.support.videos import assert_shows, decode_all, read, remux

COLOUR = (30, 200, 60)
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}


def yuv_frame(av, matrix, is_full, layout="yuv420p"):
    """A frame filled with COLOUR, converted to YUV by the formulas of ITU-T H.273."""
    (red, green, blue), (kr, kb) = np.divide(COLOUR, 255), WEIGHTS.get(matrix, WEIGHTS[6])
    y = kr * red + (1 - kr - kb) * green + kb * blue
    u, v = (blue - y) / (2 - 2 * kb), (red - y) / (2 - 2 * kr)
    luma, chroma = (255 * y, 255) if is_full else (16 + 219 * y, 224)
    frame, (dtype, scale) = av.VideoFrame(64, 48, layout), ("u1", 1)
    if "10" in layout:
        dtype, scale = "<u2", 4
    for plane, value in zip(frame.planes, (luma, 128 + chroma * u, 128 + chroma * v), strict=True):
        count = plane.buffer_size // np.dtype(dtype).itemsize
        plane.update(np.full(count, round(value * scale), dtype).tobytes())
    frame.colorspace, frame.color_range = matrix, 2 if is_full else 1
    return frame


def assert_colour(picture):
    assert np.abs(picture.numpy().astype(int) - COLOUR).max() <= 3


@pytest.mark.parametrize("matrix", [1, 2, 3, 6, 7, 9, 200])
@pytest.mark.parametrize(
    ("layout", "is_full"),
    [
        ("yuv420p", False),
        ("yuv420p", True),
        ("yuvj420p", True),
        ("yuv444p", False),
        ("yuv420p10le", False),
        ("yuv420p10le", True),
    ],
)
def test_a_frames_matrix_and_range_are_heeded(av, matrix, layout, is_full):
    assert_colour(upright_rgb(yuv_frame(av, matrix, is_full, layout)))


def write_tagged(av, path, tags):
    with av.open(str(path), "w", "mp4") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0", "x264-params": tags})
        stream.width, stream.height = 64, 48
        for index in range(2):
            frame = yuv_frame(av, 1, False)
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("rare", ["", ":transfer=log100", ":transfer=smpte2084:colorprim=smpte428"])
def test_a_bt709_clip(av, path, rare):
    assert_colour(read(write_tagged(av, path, f"colormatrix=bt709{rare}")).frames)


@pytest.mark.parametrize(("tag", "name"), [("YCgCo", "YCgCo"), ("bt2020c", "constant luminance")])
def test_a_matrix_that_ffmpeg_lacks_is_named(av, path, tag, name):
    with pytest.raises(ValueError, match=f"colour matrix .*{name}"):
        read(write_tagged(av, path, f"colormatrix={tag}"))


def test_grey_is_not_stretched(av):
    frame = av.VideoFrame.from_ndarray(np.full((48, 64), 20, np.uint8), "gray")
    assert upright_rgb(frame).unique().tolist() == [20]


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def part(path, name, frames, format="mpegts", codec="libx264"):
    return write_video(path.with_name(name), frames, 25, format=format, codec=codec)


@pytest.mark.parametrize(
    ("format", "codec"), [("mpegts", "libx264"), ("mpegts", "mpeg2video"), ("mpeg", "mpeg2video")]
)
def test_files_that_were_joined_with_cat(av, path, format, codec, warnings):
    parts = [part(path, str(n), clip(50)[n : n + 25], format, codec) for n in (0, 25)]
    video = read(join(path, *parts))
    assert_shows(video, np.concatenate([decode_all(av, each) for each in parts]))
    assert video.origin.timestamps.tolist() == pytest.approx([n / 25 for n in range(50)])
    assert video.origin.duration == pytest.approx(2)
    assert not warnings()


@pytest.mark.parametrize(("start", "shown_at"), [(1, 1), (6, 6), (40_000, 1)])
def test_joined_segments_whose_timestamps_keep_rising(av, path, start, shown_at, warnings):
    source = part(path, "source", clip(25))
    parts = [
        remux(av, source, path.with_name(str(t)), "mpegts", slice(None), t) for t in (0, start)
    ]
    times = read(join(path, *parts)).origin.timestamps.tolist()
    assert times == pytest.approx([t + n / 25 for t in (0, shown_at) for n in range(25)], abs=0.1)
    assert ["s are missing before frame 25" in text for text in warnings()] == [True] * (start == 6)


@pytest.mark.parametrize("lost", [1, 7])
def test_lost_transport_packets_never_pass_for_a_join(av, path, lost):
    """Drops packets near a key frame, as at a join. The probe must report it; decoders may not."""
    data = part(path, "a", clip(25, 32, 48)).read_bytes()
    with av.open(str(path.with_name("a"))) as container:
        packets = [(packet.pos, packet.is_keyframe) for packet in container.demux() if packet.size]
    key = next(number for number, (_, is_key) in enumerate(packets) if is_key and number > 4)
    starts = range(packets[key - 3][0], packets[key + 1][0], 188)
    # Keep only the video stream's transport packets.
    starts = [at for at in starts if data[at + 1 : at + 3] in (b"\x01\0", b"\x41\0")]
    assert len(starts) > 8
    for start in starts:
        try:
            probe_video(
                io.BytesIO(data[:start] + data[start + 188 * lost :]), Event(), told := Mock()
            )
        except ValueError as error:
            assert "damaged" in str(error)  # noqa: PT017
        else:
            assert "s are missing" in told.call_args[0][0]


def test_a_clip_that_changes_orientation_is_squashed_with_a_warning(path, warnings):
    video = read(join(path, part(path, "a", clip(4, 32, 64)), part(path, "b", clip(4, 64, 32))))
    assert len(video.origin.timestamps) == 8
    assert warnings() == [f"'{path}': frames of 32×64 are squashed to the first one's shape, 64×32"]


@pytest.mark.parametrize(
    ("order", "message"), [("ab", "has 2 video streams"), ("aba", "% of it is not encoded")]
)
def test_a_stream_that_is_left_out_gets_a_warning(path, order, message, warnings):
    """Each part is longer than the stretch at either end that FFmpeg searches for streams."""
    for name, pid in ("a", "256"), ("b", "500"):
        frames = clip(80, 96, 96)
        write_video(path.with_name(name), frames, format="mpegts", mpegts_start_pid=pid)
    video = read(join(path, *map(path.with_name, order)), max_frames=2)
    assert video.origin.duration == pytest.approx(8 * order.count("a"))
    assert [message in text for text in warnings()] == [True]

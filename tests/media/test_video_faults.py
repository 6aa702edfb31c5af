"""Colour conversion, concatenated files, and streams that do not show all of a file."""

import io
from fractions import Fraction
from threading import Event
from unittest.mock import Mock

import numpy as np
import pytest

from mm_encoder_graphs.media.video_files import FrameConverter
from mm_encoder_graphs.media.video_probe import probe_video
from tests.support.media_files import clip, write_video
from tests.support.videos import QWEN2, assert_shows, decode_all, preprocessor, read, remux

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


def upright_rgb(frame):
    return FrameConverter(pixel_aspect=1).upright_rgb(frame, print)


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


@pytest.mark.parametrize("rare", ["", ":transfer=log100", ":colorprim=smpte428"])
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


def test_a_clip_that_changes_orientation_gets_black_bars(path, warnings):
    wide, tall = (np.full((4, *size, 3), 255, np.uint8) for size in ((56, 112), (112, 56)))
    video = read(join(path, part(path, "a", wide), part(path, "b", tall)))
    columns = video.frames[-1, -1].float().mean((0, 2)) > 200
    assert columns.sum() == pytest.approx(len(columns) / 4, abs=1)
    assert columns[len(columns) // 2]
    assert video.frames[0].min() > 250
    assert not warnings()


@pytest.mark.parametrize(
    ("order", "message"), [("ab", "has 2 video streams"), ("aba", "another stream takes over")]
)
def test_a_stream_that_would_be_left_out_is_refused(path, order, message):
    """Each part is longer than the stretch at either end that FFmpeg searches for streams."""
    for name, pid, side in ("a", "256", 96), ("b", "500", 88):
        frames = clip(80, side, 112)
        write_video(path.with_name(name), frames, format="mpegts", mpegts_start_pid=pid)
    with pytest.raises(ValueError, match=message):
        read(join(path, *map(path.with_name, order)), max_frames=2)


@pytest.mark.parametrize("other_side", [32, 64])
def test_a_second_stream_is_a_preview_only_if_it_is_smaller(av, path, other_side):
    with av.open(str(path), "w", "matroska") as container:
        sides = (64, other_side)
        streams = [container.add_stream("mpeg4", 10, width=n, height=n) for n in sides]
        for stream, side in zip(streams, sides, strict=True):
            for picture in clip(4, side, side):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode())
    if other_side == 64:
        with pytest.raises(ValueError, match="has 2 video streams"):
            read(path)
    else:
        with av.open(str(path)) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        assert_shows(read(path), np.stack(frames))


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize(("aspect", "grid"), [(2, (4, 8)), (Fraction(1, 2), (4, 2))])
def test_pixels_that_are_not_square_get_the_shape_that_a_player_shows(path, format, aspect, grid):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    write_video(path, clip(2, 56, 56), format=format, edit=stretch)
    [video] = preprocessor(QWEN2).prepare_videos([path], min_pixels=784, max_pixels=10**6)
    assert video.grid[1:] == grid


def write_with_alpha(av, path, frames, format, codec, layout):
    with av.open(str(path), "w", format) as container:
        stream = container.add_stream(codec, 10, width=48, height=32, pix_fmt=layout)
        if format == "webm":
            stream.options = {"auto-alt-ref": "0"}
        for picture in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgba")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(("codec", "layout"), [("png", "rgba"), ("qtrle", "argb")])
def test_transparent_frames_are_those_of_the_same_pictures(av, path, codec, layout):
    frames = np.concatenate([clip(4), clip(4)[::-1, ..., :1]], axis=-1)
    assert_shows(read(write_with_alpha(av, path, frames, "mov", codec, layout)), list(frames))


@pytest.mark.parametrize(
    "encoding",
    [
        ("webm", "libvpx", "yuva420p"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("mov", "prores_ks", "yuva444p10le"),
    ],
)
def test_transparency_survives_a_lossy_codec(av, path, encoding):
    frames = np.zeros((30, 32, 48, 4), np.uint8)
    frames[:, :16, :, 3] = 255
    video = read(write_with_alpha(av, path, frames, *encoding), fps=1)
    assert video.frames[:, :, :8].max() < 10
    assert video.frames[:, :, -8:].min() > 245
    assert video.origin.timestamps.tolist() == pytest.approx([0, 0.7, 1.5, 2.2])


@pytest.mark.parametrize(
    ("transfer", "white"),
    [("arib-std-b67", 0.75), pytest.param("smpte2084", 0.58, marks=pytest.mark.exhaustive)],
)
def test_hdr_is_converted(av, path, transfer, white):
    """The signals of diffuse white and of 18% grey are those of ITU-R BT.2408."""
    tags = f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}"
    with av.open(str(path), "w", "mp4") as container:
        stream = container.add_stream("libx264", 10, {"x264-params": tags, "qp": "0"})
        stream.width, stream.height, stream.pix_fmt = 64, 48, "yuv420p10le"
        for signal in (white, 0.38):
            frame = av.VideoFrame(64, 48, "yuv420p10le")
            for plane, value in zip(frame.planes, (64 + 876 * signal, 512, 512), strict=True):
                plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if int(av.__version__.partition(".")[0]) < 18:
        with pytest.raises(ValueError, match="HDR, which needs PyAV 18"):
            read(path)
    else:
        means = read(path).frames[0].float().mean((1, 2, 3))
        assert means.tolist() == pytest.approx([253, 108], abs=3)

"""Write video files, and read them as the library does, and as plain PyAV does."""

from contextlib import contextmanager
from functools import cache
from threading import Event
from unittest import mock

import numpy as np
import pytest
import torch
from einops import rearrange

from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.media import videos
from mm_encoder_graphs.media.images import load_image
from mm_encoder_graphs.media.sampling import Sampling
from mm_encoder_graphs.media.sources import warn_about
from mm_encoder_graphs.media.video_decoder import VideoDecoder
from mm_encoder_graphs.media.videos import read_clip
from tests.support.media_files import noise, write_video

QWEN2, QWEN3 = "qwen2-vl-2b", "qwen3-vl-2b"
MAX_PIXELS = 6000
FRAMES = 240
X265 = "keyint=11:scenecut=0:b-adapt=0:log-level=none:pools=none:frame-threads=1"
OPEN_GOP = {"x264-params": "open-gop=1:keyint=11:scenecut=0:b-adapt=0"}


class EveryFrame(Sampling):
    def _resolved(self, processor):
        return None, None, processor.max_frames


@cache
def preprocessor(model):
    return open_checkpoint(f"random:{model}").preprocessor(max_pixels=MAX_PIXELS)


def read(path, model=QWEN2, stop=None, **sampling):
    """Without `sampling`, Qwen2-VL's preprocessor keeps every frame here."""
    chosen = EveryFrame() if model == QWEN2 and not sampling else Sampling(**sampling)
    resizer, warn = preprocessor(model).resizer("video"), warn_about(str(path))
    with open(path, "rb") as file:
        return read_clip(file, resizer, chosen, warn, stop or Event())


def decode_all(av, path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def assert_shows(video, pictures, model=QWEN2):
    """The video has the pixels that transformers' processor makes of these pictures."""
    frames, processor = [load_image(each) for each in pictures], preprocessor(model).video_processor
    frames *= 2 if len(frames) == 1 else 1
    # Qwen3-VL's size bounds the whole clip, with an odd last frame counted twice.
    most = MAX_PIXELS * (len(frames) + len(frames) % 2 if model == QWEN3 else 1)
    stock = processor(
        [torch.stack(frames).permute(0, 3, 1, 2)],
        size={"shortest_edge": min(processor.size.shortest_edge, most), "longest_edge": most},
        **dict.fromkeys(["do_sample_frames", "do_rescale", "do_normalize"], False),
        input_data_format="channels_first",
        return_tensors="pt",
    )
    assert [list(video.grid)] == stock["video_grid_thw"].tolist()
    layout = "t f (h a y) (w b x) c -> (t h w a b) (c f y x)"
    side = processor.patch_size
    patches = rearrange(video.frames, layout, a=2, b=2, y=side, x=side)
    assert torch.equal(patches.float(), stock["pixel_values_videos"].float())


def remux(av, source, target, format, keep, shift=0):
    with av.open(str(source)) as given, av.open(str(target), "w", format) as made:
        stream = made.add_stream_from_template(given.streams.video[0], opaque=True)
        for packet in [packet for packet in given.demux() if packet.size][keep]:
            ticks = round(shift / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts + ticks, packet.dts + ticks
            made.mux(packet)
    return target


def write(av, path, format="mp4", codec="libx264", options=None, seed=0, length=FRAMES, **more):
    """Writes a panning clip: all frames differ, yet encoders predict each from its neighbours."""
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV cannot write {codec}")

    def edit(stream):
        stream.options = {"g": "11", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
        stream.options |= {"x265-params": X265} if codec == "libx265" else {}
        stream.options |= {"deadline": "realtime", "cpu-used": "8"} if "vpx" in codec else {}
        stream.options |= options or {}
        stream.thread_count = 1
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"

    wide = noise(seed, 16, 16 + FRAMES).repeat(4, 0).repeat(4, 1)
    frames = [wide[:, step : step + 64].copy() for step in range(length)]
    return write_video(path, frames, 25, format=format, codec=codec, edit=edit, **more)


def rewrite(av, sources, target, edit, format="mp4"):
    """Writes the packets that `edit` returns as one file. It gets a list for each source."""
    given = [av.open(str(source)) for source in sources]
    with av.open(str(target), "w", format) as made:
        stream = made.add_stream_from_template(given[0].streams.video[0], opaque=True)
        for packet in edit(*([p for p in each.demux() if p.size] for each in given)):
            packet.stream = stream
            made.mux(packet)
    for each in given:
        each.close()
    return target


def decodes_in_full():
    return mock.patch.object(videos, "_decode_in_full", wraps=videos._decode_in_full)


@contextmanager
def fed_packets():
    """Yields a list of the timestamps of the packets that get decoded."""
    fed, frames = [], VideoDecoder.frames

    def watched(decoder, packets):
        return frames(decoder, (fed.append(packet.pts) or packet for packet in packets))

    with mock.patch.object(VideoDecoder, "frames", watched):
        yield fed

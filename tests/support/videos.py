"""Read video files as the library does, and as plain PyAV does."""

from functools import cache

import numpy as np
import torch

from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.media.content_warnings import warn_about
from mm_encoder_graphs.media.sampling import Sampling
from mm_encoder_graphs.media.video_files import read_video

QWEN2, QWEN3 = "qwen2-vl-2b", "qwen3-vl-2b"


class EveryFrame(Sampling):
    def _resolved(self, processor):
        return None, None, processor.max_frames


@cache
def preprocessor(model):
    return open_checkpoint(f"random:{model}").preprocessor(max_pixels=6000)


def read(path, model=QWEN2, stop=None, **sampling):
    """Without `sampling`, Qwen2-VL's preprocessor keeps every frame here."""
    chosen = EveryFrame() if model == QWEN2 and not sampling else Sampling(**sampling)
    resizer, warn = preprocessor(model).resizer("video"), warn_about(str(path))
    with open(path, "rb") as file:
        return read_video(file, resizer, chosen, warn, stop)


def decode_all(av, path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def assert_shows(video, frames, model=QWEN2):
    wanted = preprocessor(model).prepare_video(frames)
    assert video.grid == wanted.grid
    assert torch.equal(video.frames, wanted.frames)


def remux(av, source, target, format, keep, shift=0):
    with av.open(str(source)) as given, av.open(str(target), "w", format) as made:
        stream = made.add_stream_from_template(given.streams.video[0], opaque=True)
        for packet in [packet for packet in given.demux() if packet.size][keep]:
            ticks = round(shift / packet.time_base)
            packet.stream, packet.pts, packet.dts = stream, packet.pts + ticks, packet.dts + ticks
            made.mux(packet)
    return target

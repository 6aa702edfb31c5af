"""Small picture and video files whose right pixels are known."""

import io
import json
from fractions import Fraction

import numpy as np
from PIL import Image, TiffImagePlugin


def noise(seed=0, height=32, width=48):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def write_image(path, seed=0, height=32, width=48, format="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed, height, width)).save(path, format)
    return path


def clip(count, height=32, width=48):
    return np.stack([noise(seed, height, width) for seed in range(count)])


def write_video(
    path, frames, rate=10, *, format="mp4", codec="libx264rgb", times=None, edit=None, **options
):
    """Lossless with the default codec. `times` are in milliseconds; `edit` sees the stream."""
    import av

    with av.open(str(path), "w", format, options) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "rgb24" if codec == "libx264rgb" else "yuv420p"
        stream.options = {"qp": "0"} if codec == "libx264rgb" else {"g": "10"}
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if edit is not None:
            edit(stream)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = index if times is None else times[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def read_report(path):
    """Returns a report of failed or skipped files as {input: reason}."""
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {row["input"]: row["reason"] for row in rows}


def tiff(*directories, **options):
    """Each directory is a picture, or a picture and its tags."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for directory in directories:
            array, tags = directory if isinstance(directory, tuple) else (directory, {})
            Image.fromarray(array).save(writer, "TIFF", tiffinfo=tags, **options)
            writer.newFrame()
    return file.getvalue()

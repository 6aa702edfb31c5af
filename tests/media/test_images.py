import io
import os
import struct
import subprocess
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from mm_encoder_graphs.media.images import load_image
from tests.support.media_files import noise, write_image

RGB = noise()
GREY = RGB[..., 0].copy()
GREY_RGB = np.stack([GREY] * 3, -1)


@pytest.fixture(params=["path", "PIL"])
def saved(request, tmp_path):
    """saved(image, format, **options) saves it and loads it back, by path or as a PIL image."""

    def load(image, format, **options):
        path = tmp_path / "Ünï 写真.TXT"
        image.save(path, format, **options)
        if request.param == "path":
            return load_image(path).numpy()
        with Image.open(path) as opened:
            return load_image(opened).numpy()

    return load


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000"])
def test_lossless_formats(saved, format):
    assert np.array_equal(saved(Image.fromarray(RGB), format, lossless=True), RGB)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "CMYK", {}),
        ("WEBP", "RGB", {}),
        ("AVIF", "RGB", {}),
    ],
)
def test_lossy_formats(saved, format, mode, options):
    Image.init()
    if format not in Image.SAVE:
        pytest.skip(f"this Pillow has no {format}")
    y, x = np.mgrid[:32, :48]
    smooth = np.stack([4 * x, 6 * y, 250 - 2 * x], -1).astype(np.uint8)
    loaded = saved(Image.fromarray(smooth).convert(mode), format, quality=98, **options)
    assert np.abs(loaded.astype(int) - smooth).mean() < 2


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("L", "PNG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("P", "BMP"),
        ("CMYK", "TIFF"),
        ("I", "TIFF"),
        ("F", "TIFF"),
    ],
)
def test_modes(saved, mode, format):
    assert np.array_equal(saved(Image.fromarray(GREY).convert(mode), format), GREY_RGB)


@pytest.mark.parametrize("mode", Image.MODES)
def test_white_is_white_in_every_mode(mode):
    white = Image.new("RGB", (4, 4), "white")
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (4, 4), b"\xff" * 32)
    else:
        image = white.convert({"La": "LA", "RGBa": "RGBA"}.get(mode, "RGB")).convert(mode)
    assert load_image(image).min() >= 253


@pytest.mark.parametrize("scale", [256, 257])
@pytest.mark.parametrize(
    ("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<i4")]
)
def test_16_bits_are_scaled(saved, format, dtype, scale):
    deep = Image.fromarray((GREY.astype(int) * scale).astype(dtype))
    assert np.array_equal(saved(deep, format), GREY_RGB)


@pytest.mark.parametrize(
    ("array", "format", "message"),
    [
        (GREY.astype(np.uint16), "TIFF", "0 to 255, become 0 to 0 in 8 bits"),
        (GREY.astype(np.uint16) * 16, "PNG", "become 0 to 15 in 8 bits"),
        (GREY.astype(np.uint16) + 30_000, "PNG", "become 117 to 118 in 8 bits"),
        (GREY / np.float32(100), "TIFF", "become 0 to 3 in 8 bits"),
        # Pillow opens this in mode I, in which such low values otherwise mean an 8-bit picture.
        (GREY.astype(np.int32), "PPM", "become 0 to 0 in 8 bits"),
    ],
)
def test_deep_grey_that_would_be_blank_is_refused(saved, array, format, message):
    with pytest.raises(ValueError, match=message):
        saved(Image.fromarray(array), format)


def test_16_bits_where_zero_is_white(saved):
    inverted = Image.fromarray((~GREY).astype(np.uint16) * 257)
    assert np.array_equal(saved(inverted, "TIFF", tiffinfo={262: 0}), GREY_RGB)


def test_floats_up_to_one_are_scaled(saved):
    assert np.array_equal(saved(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY_RGB)


@pytest.mark.parametrize("value", [-1, 1000, np.nan])
def test_floats_of_unknown_scale_are_refused(value):
    with pytest.raises(ValueError, match="no known scale"):
        load_image(Image.new("F", (4, 4), value))


def png(width, height, depth, rows):
    """Builds an RGB PNG directly, since Pillow cannot write 16-bit colour or a false header."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")


def test_16_bit_colour(tmp_path):
    (tmp_path / "a").write_bytes(png(48, 32, 16, (RGB.astype(int) * 257).astype(">u2")))
    assert np.array_equal(load_image(tmp_path / "a"), RGB)


def test_dark_16_bit_colour_is_refused():
    with pytest.raises(ValueError, match="black, or nearly"):
        load_image(png(48, 32, 16, RGB.astype(">u2")))


def test_a_white_drawing_on_nothing_goes_over_black(saved):
    assert np.array_equal(saved(Image.fromarray(np.dstack([GREY | 255, GREY])), "PNG"), GREY_RGB)


@pytest.mark.parametrize("kind", ["profile", "text", "international text"])
def test_metadata_past_pillows_limit_costs_neither_the_picture_nor_its_orientation(kind):
    text, exif, file = PngImagePlugin.PngInfo(), Image.Exif(), io.BytesIO()
    exif[274] = 3
    if kind != "profile":
        (text.add_text if kind == "text" else text.add_itxt)("history", "x" * 1_500_000, zip=True)
    profile = bytes(1_500_000) if kind == "profile" else None
    Image.fromarray(RGB).save(file, "PNG", icc_profile=profile, pnginfo=text, exif=exif)
    assert np.array_equal(load_image(file), RGB[::-1, ::-1])


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_alpha_goes_over_white(saved, format):
    alpha = noise(1)[..., :1]
    wanted = RGB * (alpha / 255) + (255 - alpha)
    loaded = saved(Image.fromarray(np.dstack([RGB, alpha])), format, lossless=True)
    assert np.abs(loaded - wanted).max() <= 0.51


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [
        ("P", "PNG", 7),
        ("P", "GIF", 7),
        ("L", "PNG", 7),
        ("RGB", "PNG", (7, 7, 7)),
        ("I;16", "PNG", 7 * 257),
    ],
)
def test_a_transparent_colour_is_white(saved, mode, format, key):
    deep = mode == "I;16"
    image = Image.fromarray(GREY * np.uint16(257)) if deep else Image.fromarray(GREY).convert(mode)
    assert (GREY == 7).any()
    wanted = np.where(GREY_RGB == 7, 255, GREY_RGB)
    assert np.array_equal(saved(image, format, transparency=key), wanted)


# How a camera stores an upright picture under each orientation.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(RGB, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_exif_rotation(saved, format, orientation):
    stored = Image.fromarray(STORED[orientation])
    assert np.array_equal(saved(stored, format, exif=exif(orientation), lossless=True), RGB)


def test_a_callers_image_is_left_alone_and_rotated_once():
    file = io.BytesIO()
    Image.fromarray(STORED[6]).save(file, "JPEG", exif=exif(6))
    image = Image.open(file)
    loaded = load_image(image)
    assert (image.size, image.getexif()[274], image.format) == ((32, 48), 6, "JPEG")
    assert loaded.shape == RGB.shape
    assert torch.equal(load_image(image), loaded)
    assert torch.equal(load_image(ImageOps.exif_transpose(image)), loaded)


def test_a_malformed_tag_beside_the_orientation_does_not_stop_the_rotation(saved):
    # XResolution holds text here, which Pillow can read but cannot write back.
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 4, b"abc")
    data = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert np.array_equal(saved(Image.fromarray(STORED[6]), "PNG", exif=data), RGB)


def test_a_picture_with_alpha_is_rotated_too(saved):
    stored = Image.fromarray(STORED[6]).convert("RGBA")
    assert np.array_equal(saved(stored, "PNG", exif=exif(6)), RGB)


def test_damaged_exif_is_ignored(saved):
    assert np.array_equal(saved(Image.fromarray(RGB), "PNG", exif=b"Exif\0\0nonsense"), RGB)


@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.95])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_an_error(tmp_path, format, fraction):
    path = write_image(tmp_path / "cut", format=format)
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(ValueError, match="cut: the image is damaged, cut short"):
        load_image(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a supported"),
        (b"BMW 3 series, 2004, one careful owner", "not a supported"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "the image is damaged"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isomavc1", "a video"),
        (png(20_000, 15_001, 8, []), "20000×15001 is over the limit"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_image(tmp_path / "a.jpg")


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(ValueError, match="not a regular file"):
        load_image(tmp_path / "a.png")


def test_eps_runs_no_program(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("a program was run"))
    path = write_image(tmp_path / "a.png", format="EPS")
    with pytest.raises(ValueError, match="not a supported"):
        load_image(path)
    with Image.open(path) as image, pytest.raises(ValueError, match="Ghostscript"):
        load_image(image)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_pillows_lower_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_image(write_image(tmp_path / "a", format=format)).shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 100


def test_a_reader_that_applies_pillows_limit_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
        load_image(write_image(tmp_path / "a", format="TIFF"))


@pytest.mark.filterwarnings("error")
def test_arrays_of_any_layout():
    read_only = np.asarray(Image.fromarray(RGB))
    for array in (read_only, RGB[..., ::-1], np.asfortranarray(RGB), torch.from_numpy(RGB)):
        assert np.array_equal(load_image(array), array)


@pytest.mark.parametrize("array", [RGB / 255, RGB[None], GREY[0]])
def test_other_arrays_are_refused(array):
    with pytest.raises(ValueError, match=r"expected a uint8 array \[height, width, 3\]"):
        load_image(array)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_jpeg_gives_pillows_own_pixels(monkeypatch, orientation, progressive):
    monkeypatch.setattr("mm_encoder_graphs.media.images._LARGE_PIXELS", 1000)
    (exif := Image.Exif())[0x112] = orientation
    picture = Image.fromarray(noise(0, 131, 197))
    picture.save(file := io.BytesIO(), "JPEG", exif=exif, progressive=progressive)
    whole, cut = file.getvalue(), file.getvalue()[:-4000]
    with pytest.raises(ValueError, match="cut short"):
        load_image(cut)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    for data in whole, cut:
        wanted = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert np.array_equal(load_image(data), wanted)

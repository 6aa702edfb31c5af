"""HEIC and AVIF, as phones save them."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, features

from mm_encoder_graphs import pages
from mm_encoder_graphs.media.images import load_image
from tests.support.media_files import clip, noise

RGB = noise()


def heic(*pictures, **options):
    import pillow_heif

    made, file = pillow_heif.HeifFile(), io.BytesIO()
    for picture in pictures:
        made.add_from_pillow(picture)
    made.save(file, quality=-1, chroma=444, matrix_coefficients=0, **options)
    return file.getvalue()


def test_a_phones_heic_is_upright_and_not_its_thumbnail():
    picture, exif = Image.fromarray(noise(0, 96, 128)), Image.Exif()
    exif[274] = 6
    loaded = load_image(heic(picture, exif=exif.tobytes(), thumbnails=[64]))
    assert np.array_equal(loaded, np.rot90(picture, -1))
    assert "HEIF" not in Image.OPEN  # the program's Pillow is as it was


def test_further_pictures_in_a_heic_are_pages():
    data = heic(*(Image.fromarray(noise(seed, 64, 64)) for seed in range(2)))
    loaded = np.array([load_image(page) for page in pages(data)], int)
    assert np.abs(loaded - clip(2, 64, 64)).max() <= 1  # only the first is written without loss


def test_an_hdr_heic_is_refused():
    with pytest.raises(ValueError, match="HDR"):
        load_image(heic(Image.fromarray(noise(0, 64, 64)), transfer_characteristics=16))


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="Pillow lacks AVIF")
def test_an_hdr_avif_is_refused():
    Image.fromarray(RGB).save(file := io.BytesIO(), "AVIF")
    data = file.getvalue()
    assert load_image(data).shape == RGB.shape
    transfer = data.index(b"colrnclx") + 11
    with pytest.raises(ValueError, match="HDR"):
        load_image(data[:transfer] + b"\x10" + data[transfer + 1 :])


def test_without_a_heic_reader_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="the heic extra: pip install pillow-heif"):
        load_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")

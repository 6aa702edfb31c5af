"""A picture that is blank as it is shown gets a warning, and an error names its true cause."""

import errno
import io

import numpy as np
import pytest
from PIL import Image

from mm_encoder_graphs.media.images import load_image, read_page
from tests.support.media_files import noise, write_image
from tests.support.videos import QWEN2, preprocessor

GREY = noise()[..., 0].copy()
PAGES = {"save_all": True, "append_images": [Image.fromarray(~GREY)] * 2}


@pytest.mark.parametrize("as_pil", [False, True])
@pytest.mark.parametrize(
    ("array", "format", "options", "message"),
    [
        (GREY.astype(np.uint16) + 65_000, "PNG", {}, "become 253 to 254 in 8 bits"),
        (np.dstack([GREY, GREY & 0]), "PNG", {}, "wholly transparent"),
        (GREY.astype(np.uint16) * 257, "PNG", {}, None),
        (np.zeros((9, 9), np.uint16), "PNG", {}, None),
        (GREY.astype(np.int32) // 32, "TIFF", {}, None),
        (np.dstack([GREY, GREY]), "PNG", {}, None),
        (GREY, "MPO", PAGES, None),
        (GREY, "GIF", {}, None),
    ],
)
def test_a_content_warning_names_its_file(
    tmp_path, warnings, as_pil, array, format, options, message
):
    Image.fromarray(array).save(path := tmp_path / "a\nb", format, **options)
    with Image.open(path) as image:
        preprocessor(QWEN2).prepare_images([image if as_pil else path])
    found = [(text.startswith(f"{str(path)!r}: "), message in text) for text in warnings()]
    assert found == [(True, True)] * (message is not None)


def test_without_a_file_the_item_is_named(warnings):
    more = {"save_all": True, "append_images": [Image.new("L", (9, 9))]}
    Image.fromarray(GREY).save(file := io.BytesIO(), "TIFF", **more)
    preprocessor(QWEN2).prepare_images([GREY, Image.open(file)])
    [warning] = warnings()
    assert warning.startswith("item 1: a PIL image is its current frame alone")


def test_a_callers_page_and_edits_are_kept(warnings):
    Image.fromarray(GREY).save(file := io.BytesIO(), "GIF", **PAGES)
    with Image.open(file) as image:
        image.paste(0, (0, 0, *image.size))
        assert len(load_image(image).unique()) == 1
        image.seek(1)
        assert np.array_equal(load_image(image)[..., 0], ~GREY)
    assert not warnings()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "BMP", "GIF"])
def test_a_closed_image_is_not_called_damaged(tmp_path, format):
    path = write_image(tmp_path / "a", format=format)
    with Image.open(path) as left_its_block:
        pass
    with io.BytesIO(path.read_bytes()) as file:
        lost_its_file = Image.open(file)
    (closed := Image.open(path)).load()
    closed.close()
    for image in (left_its_block, lost_its_file, closed):
        with pytest.raises(ValueError, match="the PIL image or its file is closed"):
            load_image(image)


def test_a_failing_disk_is_not_called_a_damaged_picture(tmp_path):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 30:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    with pytest.raises(OSError, match="Input/output error"):
        read_page(Failing(write_image(tmp_path / "a").read_bytes()), 0, print, (1, 1))

"""Every page of a document is encoded, and nothing else in its file passes for one."""

import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

from mm_encoder_graphs import VisionEncoder, load_output, pages
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.media import limits, picture_files
from mm_encoder_graphs.media.images import load_image
from mm_encoder_graphs.media.sampling import Sampling
from mm_encoder_graphs.media.whole_files import decode
from tests.support.media_files import noise, read_report, tiff, write_image
from tests.support.media_jobs import MODEL_TYPE, encode
from tests.support.videos import QWEN2, preprocessor

SCANS = [noise(0, 60, 40), noise(1, 32, 48), noise(2, 90, 70)]
COLOURS = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
PREVIEW, MASK, DNG = {254: 1}, {254: 4}, {50706: b"\1\4\0\0"}


def pdf(sizes=((210, 297), (297, 210), (100, 100)), **options):
    first, *others = map(Image.new, ["RGB"] * 3, sizes, COLOURS)
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=others, **options)
    return file.getvalue()


def assert_pages(file, wanted):
    loaded = [load_image(page) for page in pages(file)]
    assert [each.tolist() for each in loaded] == [each.tolist() for each in wanted]


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_a_tiffs_pages(tmp_path, options):
    (tmp_path / "scan").write_bytes(data := tiff(*SCANS, **options))
    for form in (data, io.BytesIO(data), tmp_path / "scan"):
        assert_pages(form, SCANS)


def test_each_page_has_its_own_mode_and_orientation():
    grey = SCANS[1][..., 0]
    data = tiff((SCANS[0], {274: 3}), grey, (SCANS[2], {274: 6}))
    assert_pages(data, [SCANS[0][::-1, ::-1], np.dstack([grey] * 3), np.rot90(SCANS[2], -1)])


def test_a_thumbnail_or_a_mask_is_not_a_page():
    small = noise(9, 8, 8)
    assert_pages(tiff(SCANS[0], (small, PREVIEW), SCANS[1], (small, MASK)), SCANS[:2])
    for data in (tiff((small, PREVIEW), SCANS[0]), tiff(SCANS[0], (small, {255: 2}))):
        assert np.array_equal(load_image(data), SCANS[0])


@pytest.mark.parametrize("tags", [PREVIEW, DNG, PREVIEW | DNG])
def test_a_raw_files_preview_does_not_stand_in_for_it(tags):
    with pytest.raises(ValueError, match="raw file, such as DNG"):
        load_image(tiff((noise(0, 64, 96), tags)))


def test_canons_raw_files_are_refused_by_name():
    with pytest.raises(ValueError, match="Canon CR2"):
        load_image(b"II*\0\x10\0\0\0CR\2\0" + bytes(100))


def test_a_fax_has_its_true_shape():
    for rows, turn, shape in (
        (98, 1, (204, 408)),
        (98, 6, (408, 204)),
        (196, 1, (196, 408)),
        (392, 1, (392, 784)),
    ):
        options = {"dpi": (204, rows), "compression": "group3", "tiffinfo": {274: turn}}
        Image.new("1", (408, rows)).save(file := io.BytesIO(), "TIFF", **options)
        assert load_image(file).shape[:2] == shape


def test_a_stack_with_unlisted_pictures_is_refused():
    with pytest.raises(ValueError, match="ImageJ stack"):
        pages(tiff((SCANS[0], {270: "ImageJ=1.54\nimages=3\n"})))


@pytest.mark.parametrize("mode", [0, 3])
def test_text_is_drawn_and_a_page_that_loses_all_of_it_is_refused(mode):
    """Text in the invisible mode stands in for a font that this machine lacks."""
    data = b"""%%PDF-1.4
    1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
    2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
    3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R/Resources
    <</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj
    4 0 obj <</Length 36>> stream\nBT /F 40 Tf %d Tr 9 9 Td (Hi) Tj ET  \nendstream endobj
    trailer <</Root 1 0 R>>"""
    if mode:
        with pytest.raises(ValueError, match="install the fonts"):
            load_image(data % mode, None, (1, 9000))
    else:
        assert load_image(data % mode, None, (1, 9000)).min() == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_a_tiff_that_is_cut_short_never_passes_for_a_shorter_one(options):
    data = tiff(*SCANS, **options)
    second, third = (page.position for page in pages(data)[1:])
    for length in (second - 50, second + 1, second + 30, third, third + 30, third + 110):
        with pytest.raises(ValueError, match="damaged"):
            [load_image(page) for page in pages(data[:length])]


@pytest.mark.parametrize("document", [tiff(*SCANS), pdf()], ids=["TIFF", "PDF"])
def test_several_pages_are_refused_as_one_picture(document):
    with pytest.raises(ValueError, match=r"item 1: it has 3 pages.* mm_encoder_graphs\.pages\("):
        preprocessor(QWEN2).prepare_images([SCANS[0], document])


def test_any_other_picture_is_one_page(tmp_path):
    assert_pages(write_image(tmp_path / "a"), [noise()])
    assert len(preprocessor(QWEN2).prepare_images([pdf([(50, 50)])])) == 1
    with pytest.raises(ValueError, match="one file's path"):
        pages([tmp_path / "a"])


@pytest.mark.parametrize("dpi", [300, 72, 2])  # pages of 2 cm to 4 m
def test_a_pdf_is_rendered_at_the_size_that_the_model_takes(dpi, monkeypatch):
    rendered, render = [], picture_files.render_page
    monkeypatch.setattr(
        picture_files, "render_page", lambda *args: rendered.append(render(*args)) or rendered[-1]
    )
    document = pickle.loads(pickle.dumps(pages(pdf(resolution=dpi))))
    prepared = preprocessor(QWEN2).prepare_images(document, max_pixels=200_000)
    assert [each.grid[1:] for each in prepared] == [(38, 26), (26, 38), (30, 30)]
    assert [page.width * page.height for page in rendered] == pytest.approx([2e5] * 3, rel=0.01)
    middles = [each.frames[0, 0, 100, 100].tolist() for each in prepared]
    assert np.abs(np.subtract(middles, COLOURS)).max() <= 3


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        ("qwen3-vl-2b", (1, 152, 108)),
        ("smolvlm-256m", (13, 32, 32)),
        ("siglip-base-224", (1, 14, 14)),
    ],
)
def test_an_a4_pages_default_size(model, grid):
    ours = open_checkpoint(f"random:{model}").preprocessor()
    assert ours.prepare_image(pdf([(595, 842)])).grid == grid


def test_a_pdf_may_be_rendered_at_a_chosen_size():
    document = pages(pdf([(512, 256), (16, 32)]), long_side=128)
    assert [load_image(page).shape[:2] for page in document] == [(64, 128), (128, 64)]
    with pytest.raises(ValueError, match="long_side must be a positive integer"):
        pages(pdf(), long_side=0)


def test_threads_may_render_at_once():
    document = pages(pdf()) * 20
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda page: load_image(page, None, (1, 9000))[9, 9], document))
    assert np.abs(np.subtract(found, COLOURS * 20)).max() <= 3


def test_refusals_name_the_cause(monkeypatch):
    with pytest.raises(ValueError, match="the PDF is damaged"):
        pages(pdf()[:300])
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -1 /O (%s) /U (%s) >>" % ((b"x" * 32,) * 2)
    with pytest.raises(ValueError, match="the PDF is encrypted"):
        pages(pdf().replace(b"trailer\n<<", b"trailer\n<<" + lock))
    monkeypatch.setattr(picture_files, "MAX_PAGES", 2)
    for document in (pdf(), tiff(*SCANS)):
        with pytest.raises(ValueError, match="more pages than the limit of 2"):
            pages(document)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ValueError, match="the pdf extra"):
        pages(pdf())


@pytest.mark.parametrize("model_type", ["qwen3_vl", "idefics3"])
def test_encode_gives_an_item_for_each_page(checkpoint, tmp_path, model_type):
    write_image(tmp_path / "in/photo.png")
    (tmp_path / "in/a.tif").write_bytes(tiff(*SCANS))
    (tmp_path / "in/z.pdf").write_bytes(pdf())
    model, out = checkpoint(model_type), tmp_path / "out"
    assert encode(model, tmp_path / "in", "--max-pixels=9000", out=out) == 0
    with VisionEncoder.from_pretrained(model, "cpu", max_pixels=9000) as encoder:
        for name, count in (("a.tif", 3), ("photo.png", 1), ("z.pdf", 3)):
            stored, document = (
                load_output(out / f"{name}.safetensors"),
                pages(tmp_path / "in" / name),
            )
            assert len(stored.split()) == count
            for wanted in (encoder.encode_images(document), encoder.submit(document).result()):
                assert stored.origins == wanted.origins
                assert stored.grid_thw.tolist() == wanted.grid_thw.tolist()
                torch.testing.assert_close(stored.embeddings, wanted.embeddings)


def test_encode_names_a_bad_page(checkpoint, tmp_path):
    (tmp_path / "bad.tif").write_bytes(tiff(SCANS[0], noise(0, 1, 300)))
    assert encode(checkpoint(MODEL_TYPE), tmp_path / "bad.tif", out=tmp_path / "out") == 1
    [bad] = read_report(tmp_path / "out/failures.jsonl").values()
    assert bad.startswith("page 2: 300×1 is over the aspect ratio")


def test_a_huge_document_is_refused_after_a_few_pages(checkpoint, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VIDEO_TOKENS", 100)
    opened, file = open_checkpoint(checkpoint(MODEL_TYPE)), io.BytesIO(tiff(*SCANS * 20))
    items = decode(opened.preprocessor(), opened.adapter.spec, Sampling(None, None), "", file, None)
    assert len(list(islice(items, 15))) == 15
    with pytest.raises(ValueError, match="its 60 pages have about 3"):
        next(items)

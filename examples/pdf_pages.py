"""Encode each page of a PDF.

    python examples/pdf_pages.py random:qwen3-vl-2b report.pdf embeddings/

The first page goes to `page-00001.safetensors`, which `load_output` reads. A bad page ends the run.

This renders the pages itself, at a size that you choose. `mm_encoder_graphs.pages` and the `encode`
command render them at the model's size.
"""

import argparse
import sys
from pathlib import Path

import pypdfium2 as pdfium
from PIL import Image

from mm_encoder_graphs import VisionEncoder, save_output

BATCH_SIZE = 8


def open_pdf(path: Path) -> pdfium.PdfDocument:
    try:
        pdf = pdfium.PdfDocument(path.absolute())
    except FileNotFoundError:
        sys.exit(f"{path} is not a file")
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            sys.exit(f"{path} is encrypted; decrypt it first")
        sys.exit(f"{path} is not a PDF, or is damaged: {error}")
    pdf.init_forms()  # or filled-in fields are not drawn
    return pdf


def render(page: pdfium.PdfPage, long_side: int) -> Image.Image:
    # A page may be metres wide, so a fixed resolution would put no bound on the bitmap.
    return page.render(scale=long_side / max(page.get_size())).to_pil()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write one file of embeddings for each page.")
    parser.add_argument("model")
    parser.add_argument("pdf", type=Path)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--long-side", type=int, default=1280, help="of each page, in pixels")
    args = parser.parse_args()
    if any(args.out.glob("*")):
        sys.exit(f"{args.out} is not empty")
    with open_pdf(args.pdf) as pdf:
        page_count = len(pdf)
    args.out.mkdir(parents=True, exist_ok=True)
    with VisionEncoder.from_pretrained(args.model) as encoder:
        for start in range(0, page_count, BATCH_SIZE):
            numbers = range(start + 1, min(start + BATCH_SIZE, page_count) + 1)
            batch = []
            # Opened for each batch, since PDFium keeps all that it has read until it is closed.
            with open_pdf(args.pdf) as pdf:
                for number in numbers:
                    try:
                        batch += encoder.prepare_images([render(pdf[number - 1], args.long_side)])
                    except (pdfium.PdfiumError, ValueError) as error:
                        sys.exit(f"{args.pdf}, page {number}: {error}")
            items = encoder.encode_images(batch).to("cpu").split()
            for number, item in zip(numbers, items, strict=True):
                save_output(args.out / f"page-{number:05d}.safetensors", item)
    print(f"encoded {page_count} pages")

"""Encode each page of a PDF.

    python examples/pdf_pages.py random:qwen3-vl-2b report.pdf embeddings/

The first page goes to `page-00001.safetensors`, which `load_output` reads. A bad page ends the run.
"""

import argparse
import sys
from pathlib import Path

from mm_encoder_graphs import VisionEncoder, pages, save_output

BATCH_SIZE = 8

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write one file of embeddings for each page.")
    parser.add_argument("model")
    parser.add_argument("pdf", type=Path)
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--long-side", type=int, default=1280, help="of each page, in pixels")
    args = parser.parse_args()
    if any(args.out.glob("*")):
        sys.exit(f"{args.out} is not empty")
    try:
        document = pages(args.pdf, long_side=args.long_side)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    with VisionEncoder.from_pretrained(args.model) as encoder:
        for start in range(0, len(document), BATCH_SIZE):
            batch, prepared = document[start : start + BATCH_SIZE], []
            for page in batch:
                try:
                    prepared += encoder.prepare_images(page)
                except ValueError as error:
                    sys.exit(f"{args.pdf}, page {page.number}: {error}")
            results = encoder.encode_images(prepared).to("cpu").split()
            for page, result in zip(batch, results, strict=True):
                save_output(args.out / f"page-{page.number:05d}.safetensors", result)
    print(f"encoded {len(document)} pages")

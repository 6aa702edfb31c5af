"""Encode a folder of pictures or a hub data set, with decoding and resizing in worker processes.

    python examples/datasets_pipeline.py random:qwen3-vl-2b photos/ embeddings/

Row 7 goes to `00000007.safetensors`, for `load_output`, with its `row` and `path` as metadata.
A bad row is reported and left out, and the exit status is then 1.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from datasets import Dataset, Image, load_dataset
from torch.utils.data import DataLoader

from mm_encoder_graphs import Prepared, VisionEncoder, save_output

SUFFIXES = {".avif", ".bmp", ".gif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def load_images(source: str, split: str, column: str) -> Dataset:
    if (folder := Path(source).absolute()).is_dir():
        # "imagefolder" would read the folder's name as a pattern, and guess splits from file names.
        paths = (str(path) for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
        dataset = Dataset.from_dict({"image": sorted(paths)})
    else:
        dataset = load_dataset(source, split=split).select_columns(column)
        dataset = dataset.rename_columns({column: "image"})
    dataset = dataset.add_column("row", range(len(dataset)))
    return dataset.cast_column("image", Image(decode=False))  # the preprocessor decodes


def prepare_rows(prepare: Callable, rows: list[dict]) -> dict[tuple[int, str], Prepared]:
    batch = {}
    for row in rows:
        image = row["image"] or {}
        data, path = image.get("bytes"), image.get("path")
        try:
            batch[row["row"], path or ""] = prepare([path if data is None else data])[0]
        except (OSError, ValueError) as error:
            print(f"row {row['row']}: {error}", file=sys.stderr)
    return batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write one file of embeddings for each row.")
    parser.add_argument("model")
    parser.add_argument("source", help="a folder of pictures, or a data set's name on the hub")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--split", default="train")
    parser.add_argument("--column", default="image")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=4)
    args = parser.parse_args()
    if any(args.out.glob("*")):
        sys.exit(f"{args.out} is not empty")
    dataset, saved = load_images(args.source, args.split, args.column), 0
    args.out.mkdir(parents=True, exist_ok=True)
    with VisionEncoder.from_pretrained(args.model) as encoder:
        collate = partial(prepare_rows, encoder.preprocessor.prepare_images)
        loader = DataLoader(dataset, args.batch_size, num_workers=args.workers, collate_fn=collate)
        for batch in loader:
            items = encoder.encode_images(list(batch.values())).to("cpu").split()
            for (row, path), item in zip(batch, items, strict=True):
                metadata = {"row": str(row), "path": path}
                save_output(args.out / f"{row:08d}.safetensors", item, metadata)
            saved += len(items)
    print(f"encoded {saved} of {len(dataset)} rows")
    sys.exit(0 if 0 < saved == len(dataset) else 1)

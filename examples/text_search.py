"""Encode a Parquet or tar shard with SigLIP, then find the pictures that a text describes.

    python examples/text_search.py photos.parquet embeddings/ "a photo of a cat" "a rocket"

The shard is encoded only once: a later search finds its results in place.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer, SiglipTextModel

from mm_encoder_graphs import load_output

parser = argparse.ArgumentParser(description="Search a shard's pictures by text.")
parser.add_argument("shard", help="a shard, or a folder of them")
parser.add_argument("out", type=Path)
parser.add_argument("queries", nargs="+")
parser.add_argument("--model", default="google/siglip-base-patch16-224")
args = parser.parse_args()

encode = [sys.executable, "-m", "mm_encoder_graphs", "encode", f"--out={args.out}"]
if subprocess.run([*encode, "--", args.model, args.shard], stdout=sys.stderr).returncode:
    sys.exit("mend what failed first, or the search would miss those pictures")

keys, vectors = [], []
for file in sorted(args.out.rglob("*.encoded.parquet")):
    for row in pq.read_table(file).to_pylist():
        for vector in load_output(row["result"]).embeddings:  # SigLIP has one for each picture
            keys.append(row["key"])
            vectors.append(vector.float())

# SigLIP was trained on texts that are padded to its full length.
tokenizer = AutoTokenizer.from_pretrained(args.model)
texts = tokenizer(args.queries, padding="max_length", truncation=True, return_tensors="pt")
with torch.no_grad():
    wanted = SiglipTextModel.from_pretrained(args.model)(texts.input_ids).pooler_output.float()
pictures = torch.stack(vectors)
for query, vector in zip(args.queries, wanted, strict=True):
    similarity, best = torch.cosine_similarity(vector, pictures).max(0)
    print(f"{query}: {keys[best]} ({similarity:.2f})")

"""Make seeded random calls, good and bad, from several threads, and report errors and memory.

Exits with 1 if a sampled result differs from transformers', a bad call is accepted, or a NaN
leaves its item. Call n is the same for a seed whichever thread makes it.
"""

from __future__ import annotations

import argparse
import json
import random
import resource
import sys
import threading
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from mm_encoder_graphs import FallbackWarning, VisionEncoder
from mm_encoder_graphs.bench.comparison import Comparison, TransformersReference
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.cli.options import add_model_arguments, capture_config
from mm_encoder_graphs.tower.spec import Grid

KINDS = {"floats": 5, "uint8": 2, "images": 2, "nan": 1, "empty": 0.2, "bad": 2}
MIB = 2**20


class Soak:
    def __init__(self, encoder: VisionEncoder, args: argparse.Namespace) -> None:
        self.encoder, self.args, self.spec = encoder, args, encoder.adapter.spec
        if self.spec.tile:
            raise ValueError("the soak needs a model that takes frames of any size")
        checkpoint = open_checkpoint(args.model, args.revision, args.subfolder)
        self.reference = TransformersReference(encoder, checkpoint)
        self.processors = checkpoint.preprocessor()
        self.comparing = threading.Lock()
        self.samples = list[Comparison]()
        # Calls take slices of these, so that making inputs is not what the soak measures.
        rows = 16 * (args.max_side * self.spec.merge) ** 2
        generator = torch.Generator().manual_seed(args.seed)
        shape = (rows, self.spec.patch_features)
        self.raw = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        table, channels = self.processors.normalisation(is_video=False), torch.arange(3)[:, None]
        if table is None:
            raise ValueError("the soak needs a model that takes raw pictures")
        self.floats = table[channels, self.raw.unflatten(1, (3, -1)).int()].flatten(1)

    def use_own_stream(self) -> None:
        if self.encoder.device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream(self.encoder.device))

    def call(self, number: int) -> tuple[str, str | None]:
        """Make call `number`. Returns its kind, and what went wrong with it or None."""
        rng = random.Random(f"{self.args.seed}:{number}")
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        try:
            self._call_and_check(kind, rng, is_sampled=number % self.args.sample_every == 0)
        except Exception as error:
            return kind, f"call {number} ({kind}): {type(error).__name__}: {error}"
        return kind, None

    def _call_and_check(self, kind: str, rng: random.Random, is_sampled: bool) -> None:
        def side() -> int:
            return self.spec.merge * round(self.args.max_side ** rng.random())

        items = 0 if kind == "empty" else rng.randint(1, 4)
        grids = [(rng.choice((1, 1, 1, 2, 3)), side(), side()) for _ in range(items)]
        count = sum(t * h * w for t, h, w in grids)
        start = rng.randrange(len(self.raw) - count)
        floats, grid_thw = self.floats[start : start + count], torch.tensor(grids).reshape(-1, 3)
        if kind == "bad":
            return self._expect_refusal(floats, grids, rng)
        if kind == "nan":
            floats = floats.clone()
            floats[0] = torch.nan
        if kind == "images":
            sizes = [(h * self.spec.patch + 3, w * self.spec.patch + 5, 3) for _, h, w in grids]
            pool = self.raw[start:].view(-1)
            images = [pool[: h * w * c].view(h, w, c) for h, w, c in sizes]
            out = self.encoder.encode_images(images)
            if is_sampled:
                batch = self.processors.image_processor(images, return_tensors="pt")
                floats, grid_thw = batch["pixel_values"], batch["image_grid_thw"]
        else:
            given = self.raw[start : start + count] if kind == "uint8" else floats
            out = self.encoder(given.to(rng.choice(("cpu", str(self.encoder.device)))), grids)

        finite = [bool(item.embeddings.isfinite().all()) for item in out.split()]
        if finite != [kind != "nan" or item > 0 for item in range(items)]:
            raise AssertionError(f"grids {grids} gave items that are finite as {finite}")
        # In half precision the bound is on a mean, which a handful of tokens cannot give.
        min_tokens = 1 if self.encoder.dtype == torch.float32 else 32
        if is_sampled and kind != "nan" and len(out.embeddings) >= min_tokens:
            with self.comparing:
                self.samples.append(sample := self.reference.compare(kind, out, floats, grid_thw))
            if not sample.matches:
                raise AssertionError(f"grids {grids} gave {sample}")

    def _expect_refusal(self, floats: torch.Tensor, grids: list[Grid], rng: random.Random) -> None:
        *others, (t, h, w) = grids
        wrong = [(t, h + 1, w), (0, h, w), (t, -h, -w), (t, h << 40, w), (t << 50, h, w)]
        calls = [(floats, [*others, grid]) for grid in wrong]
        pixels, grids = rng.choice([*calls, (floats[1:], grids), (floats[:, 1:], grids)])
        try:
            self.encoder(pixels, grids)
        except ValueError:
            return
        raise AssertionError(f"pixels {list(pixels.shape)} with grids {grids} were accepted")


def memory(calls: int, device: torch.device) -> dict[str, int]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    reading = {"calls": calls, "peak_host_mib": peak // (MIB if sys.platform == "darwin" else 1024)}
    if device.type == "cuda":
        reading["reserved_gpu_mib"] = torch.cuda.memory_reserved(device) // MIB
    return reading


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample-every", type=int, default=50, help="calls between comparisons")
    parser.add_argument("--max-side", type=int, default=24, help="of a frame, in tokens")
    parser.add_argument("--json", type=Path, help="where to write the report")
    args = parser.parse_args(argv)

    warnings.simplefilter("error", FallbackWarning)
    with VisionEncoder.from_pretrained(
        args.model,
        args.device,
        args.dtype,
        capture=capture_config(args),
        revision=args.revision,
        subfolder=args.subfolder,
    ) as encoder:
        soak, kinds, failures = Soak(encoder, args), Counter[str](), []
        readings = [memory(0, encoder.device)]
        with ThreadPoolExecutor(args.threads, initializer=soak.use_own_stream) as pool:
            for kind, failure in tqdm(pool.map(soak.call, range(args.calls)), total=args.calls):
                kinds[kind] += 1
                failures += [failure] if failure else []
                if kinds.total() % max(1, args.calls // 10) == 0:
                    readings.append(memory(kinds.total(), encoder.device))
        report: dict[str, Any] = {
            "model": args.model,
            "device": str(encoder.device),
            "dtype": str(encoder.dtype),
            "seed": args.seed,
            "calls": kinds,
            "compared": len(soak.samples),
            "worst_error": max((sample.error for sample in soak.samples), default=None),
            "stats": asdict(encoder.stats()),
            "memory": readings,
            "failures": failures,
        }
    print(text := json.dumps(report, indent=1))
    if args.json:
        args.json.write_text(text + "\n")
    return 1 if failures or not soak.samples else 0


if __name__ == "__main__":
    sys.exit(main())

"""Encode a photo, compare the result with transformers', and print what the model makes of it."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from mm_encoder_graphs import EncoderOutput, VisionEncoder, transformers_inputs
from mm_encoder_graphs.bench.reference import process_images, run_transformers, transformers_tower
from mm_encoder_graphs.bench.timing import seconds_of
from mm_encoder_graphs.checkpoint import RANDOM_PREFIX, open_checkpoint
from mm_encoder_graphs.engine.cases import token_errors
from mm_encoder_graphs.errors import CheckpointError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WITHOUT_THE_HUB = "`scripts/demo.sh random:qwen3-vl-2b` needs no hub: it has random weights"
CAT = files("skimage") / "data" / "chelsea.png"  # by Stefan van der Walt, CC0
QUESTION = "Describe this photo in one sentence."
CAPTIONS = [f"a photo of {it}" for it in ("a cat", "a dog", "a person", "food", "a landscape")]


def timed(encode: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """The result, and the best milliseconds of a few calls. A long call needs no warm-up."""
    results, times = list[Any](), list[float]()
    while len(times) < 10 and sum(times) < 5:
        times.append(seconds_of(lambda: results.append(encode()), device))
    return results[-1], 1e3 * min(times)


def compare(name: str, encoder: VisionEncoder, path: str) -> EncoderOutput:
    checkpoint, device = open_checkpoint(name), encoder.device
    adapter, processor = checkpoint.adapter, checkpoint.preprocessor().image_processor
    weights = list(checkpoint.weights())

    def with_transformers(tower: Any) -> Tensor:
        with Image.open(path) as picture:
            pixels = process_images(adapter, processor, [ImageOps.exif_transpose(picture)])
        return run_transformers(tower, *pixels)[0]

    out, our_ms = timed(lambda: encoder.encode_images([path]), device)
    tower = transformers_tower(adapter, weights, device, encoder.dtype)
    theirs, their_ms = timed(lambda: with_transformers(tower), device)
    graphs = f"{len(encoder.info()['graphs'])} CUDA graphs" if encoder.budgets else "no graphs"
    print(f"Embeddings: {list(out.embeddings.shape)}, {encoder.dtype} on {device}, with {graphs}")
    print(f"Time from the file: ours {our_ms:,.1f} ms, transformers {their_ms:,.1f} ms")

    results, exact = {"ours": out.embeddings}, theirs
    if encoder.dtype != torch.float32:
        results["transformers"] = theirs
        exact = with_transformers(transformers_tower(adapter, weights, device, torch.float32))
    for who, result in results.items():
        errors = token_errors(result, exact)
        print(
            f"Error against transformers in fp32, {who}: "
            f"worst token {errors.max():.2e}, mean {errors.mean():.2e}"
        )
    return out


def answer(name: str, out: EncoderOutput) -> str:
    """The language model reads our embeddings, so its own tower does not run."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        name, dtype=out.embeddings.dtype
    )
    model.to(out.embeddings.device)
    processor = transformers.AutoProcessor.from_pretrained(name)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = transformers_inputs(processor, prompt, images=[out], model=model)
    tokens = model.generate(**inputs, max_new_tokens=60, do_sample=False)
    new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
    return processor.decode(new_tokens, skip_special_tokens=True).strip()


def nearest_caption(name: str, out: EncoderOutput) -> str:
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(CAPTIONS, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    texts = model.get_text_features(ids).pooler_output
    return CAPTIONS[int(torch.cosine_similarity(texts, out.embeddings.to(texts)).argmax())]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--picture", default=str(CAT), help="default: a photo of a cat")
    parser.add_argument("--device", help="default: cuda where there is one, else cpu")
    parser.add_argument("--dtype", help="default: the checkpoint's, float32 on a CPU")
    args = parser.parse_args(argv)

    transformers.logging.set_verbosity_error()  # it warns of harmless things in published configs
    name = os.path.basename(args.picture)
    print(f"Encoding {name} with {args.model}. On a CPU this can take a minute.", flush=True)
    try:
        encoder = VisionEncoder.from_pretrained(args.model, args.device, args.dtype, progress=True)
        with encoder, torch.no_grad():
            out = compare(args.model, encoder, args.picture)
            if args.model.startswith(RANDOM_PREFIX):
                print("Random weights have no answer.")
            elif encoder.adapter.spec.pooled:
                print(
                    f"Captions: {'; '.join(CAPTIONS)}\nAnswer: {nearest_caption(args.model, out)}"
                )
            else:
                print(f"Question: {QUESTION}\nAnswer: {answer(args.model, out)}")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, CheckpointError):
            print(WITHOUT_THE_HUB, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

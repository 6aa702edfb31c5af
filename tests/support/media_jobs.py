"""Run `encode` on a small model, and compare its outputs with transformers'."""

import multiprocessing
from contextlib import contextmanager
from functools import cache

import torch
import transformers

from mm_encoder_graphs import cli, load_output
from tests.support.media_files import noise
from tests.support.models import assert_matches, expected

# Qwen2-VL enlarges a small picture least, which keeps these tests quick.
MODEL_TYPE = "qwen2_vl"


def encode(model, *arguments, out="out"):
    defaults = ["--device", "cpu", "--out", str(out)]
    return cli.main(["encode", str(model), *defaults, *map(str, arguments)])


def before_first_call(monkeypatch, owner, name, action):
    """Runs `action`, such as a whole other job, just before the first call of `owner.name`."""
    original, waiting = getattr(owner, name), [action]

    def hooked(*arguments, **options):
        if waiting:
            waiting.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, hooked)


@contextmanager
def forked(action):
    """A process that runs `action`, and is killed on leaving."""

    def run():
        torch.set_num_threads(1)  # OpenMP's pool is not forked
        action()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@cache
def _stock_result(seed):
    size = {"shortest_edge": 3136, "longest_edge": 1003520}
    inputs = transformers.Qwen2VLImageProcessor(size=size)(noise(seed), return_tensors="pt")
    return expected(MODEL_TYPE, inputs["pixel_values"], inputs["image_grid_thw"])


def assert_is_result_of(path, seed):
    """The file is the result of `write_image(..., seed)`."""
    assert_matches(load_output(path), _stock_result(seed))


def assert_outputs(out, seeds):
    """`out` holds exactly these results. `seeds` maps each input's name to its picture's seed."""
    found = {str(path.relative_to(out)) for path in out.rglob("*.safetensors") if path.is_file()}
    assert found == {f"{name}.safetensors" for name in seeds}
    for name, seed in seeds.items():
        assert_is_result_of(out / f"{name}.safetensors", seed)

"""Ways to rearrange a saved checkpoint's files, and to check that it still loads."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from mm_encoder_graphs import VisionEncoder
from tests.support.models import encode_and_check


def assert_loads(folder):
    with VisionEncoder.from_pretrained(folder, "cpu") as encoder:
        encode_and_check(encoder, [(1, 6, 10)])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def split_weights(folder, shard_for):
    """Moves each key of model.safetensors to the file `shard_for(key)`, and writes an index."""
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shard_of = {key: shard_for(key) for key in weights}
    for shard in set(shard_of.values()):
        save_file({key: x for key, x in weights.items() if shard_of[key] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def split_off_tower(folder, part="visual"):
    """Moves the keys that contain `part` from model.safetensors into a file of their own."""
    split_weights(folder, lambda key: f"model{'_visual' * (part in key)}.safetensors")


class Trap:
    """Unpickling it creates the file at `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)

"""Adapters that peft saves, and the weights that its own `merge_and_unload()` gives."""

from copy import deepcopy

import peft
import torch

from mm_encoder_graphs.checkpoint import open_checkpoint
from tests.support.checkpoint_files import edit_json


@torch.no_grad()
def perturb(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn(weight.shape, generator=generator)


def train(model, folder, base, config=None, **options):
    """Saves an adapter for `model` that names `base`, and returns a merged copy of the model."""
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(deepcopy(model), config)
    perturb(wrapped)
    wrapped.create_or_update_model_card = lambda folder: None  # most of the time of a save
    wrapped.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return wrapped.merge_and_unload()


def assert_has_merged_weights(name, merged_tower, base_tower, **options):
    checkpoint = open_checkpoint(name, **options)
    ours, base = dict(checkpoint.weights()), base_tower.state_dict()
    assert ours.keys() == checkpoint.adapter.weight_shapes().keys()
    torch.testing.assert_close(ours, dict(merged_tower.state_dict()), rtol=0, atol=1e-6)
    assert max((ours[name] - base[name]).abs().max() for name in ours) > 1e-3

"""One small saved model for each adapter in the registry, behind one interface.

A test that takes `each_family` runs for every adapter. A new adapter fails all of them until it has
a recipe in recipes.py.
"""

import inspect
from copy import deepcopy

import pytest
import torch

from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support import recipes, tiled_models, whole_checkpoints
from tests.support.whole_checkpoints import picture

# The first model type of each adapter.
FAMILIES = tuple({record.adapter: name for name, record in reversed(MODEL_TYPES.items())}.values())[
    ::-1
]
PICTURES = [picture(0, 96, 160), picture(1, 300, 70), picture(2, 33, 33)]
each_family = pytest.mark.parametrize("model_type", FAMILIES)


class Family:
    def __init__(self, folder, model_type, model=None, **settings):
        """`model` and the image processor's `settings` replace those of a recipe."""
        self.folder, self.model_type, self.record = folder, model_type, MODEL_TYPES[model_type]
        if model_type in recipes.RECIPES:
            self.model = model or recipes.tiny_model(model_type)
            self.processor = recipes.whole_processor(model_type, **settings)
            self.placeholder = recipes.RECIPES[model_type].placeholder
        elif model_type in tiled_models.TILED:
            self.model, self.placeholder = tiled_models.tiny_model(model_type), "<image>"
            is_chat = model_type in tiled_models.CHAT_MODELS
            make = tiled_models.whole_processor if is_chat else tiled_models.image_processor
            self.processor = make(model_type)
        else:
            saved = whole_checkpoints.Checkpoint(folder, model_type)
            self.model, self.processor = saved.model, saved.processor
            self.placeholder = whole_checkpoints.IMAGE
            return
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def copy_of_model(self, device="cpu"):
        return deepcopy(self.model).to(device)

    def text(self, pictures):
        return f"{self.placeholder * len(pictures)}What?"

    def inputs(self, *prompts, **options):
        """The processor's batch, for prompts that are each given as a list of pictures."""
        if not hasattr(self.processor, "tokenizer"):
            return self.processor([x for own in prompts for x in own], return_tensors="pt")
        texts = [self.text(own) for own in prompts]
        options |= {"padding": True, "return_tensors": "pt"}
        return self.processor(text=texts, images=list(prompts), **options)

    @torch.no_grad()
    def features(self, pictures, model=None, **options):
        """The processor and then `get_image_features`, as [outputs, tokens, width]."""
        model = model or self.model
        inner = getattr(model, "model", model)
        taken = inspect.signature(inner.get_image_features).parameters
        inputs = self.inputs(pictures, **options).to(model.device)
        out = inner.get_image_features(**{key: x for key, x in inputs.items() if key in taken})
        levels = [out.pooler_output, *(out.get("deepstack_features") or ())]
        return torch.stack([_joined(level) for level in levels]).cpu()

    def pixel_arguments(self, pictures):
        """The processor's pixels, and whatever else the encoder needs with them."""
        inputs = self.inputs(pictures)
        return inputs["pixel_values"], inputs.get("image_grid_thw", inputs.get("image_sizes"))

    def tower_of(self, model):
        inner = getattr(model, "model", model)
        names = self.record.held_modules or ("visual", "vision_model")
        return next(getattr(inner, name) for name in names if hasattr(inner, name))


def _joined(level):
    parts = [level] if isinstance(level, torch.Tensor) else level
    return torch.cat([part.flatten(0, -2) for part in parts])

"""Small models of the families that take tiles, and transformers' results for them.

Between them they have head sizes 64 and 72, tiles with a margin that fills no patch, and an epsilon
that is not the default.
"""

from functools import cache

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from mm_encoder_graphs.tower.random_weights import fill_randomly
from tests.support.whole_checkpoints import NORMALISATION

_BLOCKS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 172}
VISION = {
    "idefics3": _BLOCKS | {"hidden_size": 128, "image_size": 80, "patch_size": 5},
    "smolvlm": _BLOCKS | {"hidden_size": 144, "image_size": 90, "patch_size": 14},
    "siglip": _BLOCKS | {"hidden_size": 144, "image_size": 75, "patch_size": 14},
}
TILED, CHAT_MODELS = tuple(VISION), ("idefics3", "smolvlm")
SCALE = {"idefics3": 4, "smolvlm": 3}
TILE_TOKENS = {"idefics3": 16, "smolvlm": 4, "siglip": 1}
_CLASSES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
_SPECIAL += ["<|endoftext|>", *(f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7))]
_IMAGE_TOKEN, _PAD_TOKEN = 256, 261


def tiny_model(model_type, seed=0, scale=None, **vision):
    """A whole model in fp32, whose answer depends on the picture."""
    vision = VISION[model_type] | {"layer_norm_eps": 1e-2} | vision
    text = {"vocab_size": 300, "num_hidden_layers": 1, "num_attention_heads": 2}
    text |= {"intermediate_size": 64, "bos_token_id": None, "eos_token_id": None}
    if model_type == "siglip":
        text["hidden_size"] = vision["hidden_size"]
        config = transformers.SiglipConfig(vision_config=vision, text_config=text)
        model = transformers.SiglipModel(config)
    else:
        text |= {"hidden_size": 64, "num_key_value_heads": 1, "pad_token_id": _PAD_TOKEN}
        config = transformers.CONFIG_MAPPING[model_type](
            vision_config=vision,
            text_config=text,
            scale_factor=scale or SCALE[model_type],
            image_token_id=_IMAGE_TOKEN,
            pad_token_id=_PAD_TOKEN,
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        weights = {name: x for name, x in model.named_parameters() if "logit" not in name}
        fill_randomly(weights, torch.Generator().manual_seed(seed))
        if model_type != "siglip":
            model.lm_head.weight[256:] = 0  # a generated placeholder would be taken for a picture
    return model.eval()


def image_processor(model_type, **settings):
    side = VISION[model_type]["image_size"]
    if model_type == "siglip":
        size = {"size": {"height": side, "width": side}}
        return transformers.SiglipImageProcessor(**size | NORMALISATION | settings)
    size = {"size": {"longest_edge": 3 * side}, "max_image_size": {"longest_edge": side}}
    processor_class = getattr(transformers, f"{_CLASSES[model_type]}ImageProcessor")
    return processor_class(**size | NORMALISATION | settings)


def whole_processor(model_type):
    vocab = {word: index for index, word in enumerate(sorted(ByteLevel.alphabet()) + _SPECIAL)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=_SPECIAL)
    tokenizer.padding_side = "left"
    videos = [transformers.SmolVLMVideoProcessor()] if model_type == "smolvlm" else []
    return getattr(transformers, f"{_CLASSES[model_type]}Processor")(
        image_processor(model_type), tokenizer, *videos, image_seq_len=TILE_TOKENS[model_type]
    )


def save(folder, model_type, **settings):
    tiny_model(model_type).save_pretrained(folder)
    image_processor(model_type, **settings).save_pretrained(folder)
    return folder


stock_model = cache(tiny_model)


def random_tiles(model_type, count, seed=0):
    side = VISION[model_type]["image_size"]
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def features(model, tiles):
    """`get_image_features` on [tiles, C, H, W], as [1, tokens, width]."""
    is_siglip = model.config.model_type == "siglip"
    tiles = tiles.to(model.device, model.dtype)
    pooled = model.get_image_features(tiles if is_siglip else tiles[None]).pooler_output
    return torch.cat([part.flatten(0, -2) for part in ([pooled] if is_siglip else pooled)])[None]


def expected(model_type, tiles):
    return features(stock_model(model_type), tiles)


def tiles_of(processor, picture, **options):
    return processor([picture], return_tensors="pt", **options)["pixel_values"].flatten(0, -4)


def expected_of_pictures(model_type, pictures, **settings):
    processor = image_processor(model_type, **settings)
    return expected(model_type, torch.cat([tiles_of(processor, each) for each in pictures]))

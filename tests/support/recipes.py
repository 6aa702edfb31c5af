"""How to build a small model and its processor, for the families without a file of their own.

The towers have the published head sizes, MLP widths that need padding, and epsilons and
normalisations that are not the defaults.
"""

from copy import deepcopy
from typing import NamedTuple

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from mm_encoder_graphs.tower.random_weights import fill_randomly
from tests.support.whole_checkpoints import NORMALISATION

_WORDS = ["<|endoftext|>", "<bos>", "<image>", "<start_of_image>", "<end_of_image>"]
_WORDS += ["[IMG_BREAK]", "[IMG_END]", "<|image|>", "<|video|>"]
_WORDS += [f"<|{edge}_of_{kind}|>" for edge in ("begin", "end") for kind in ("image", "video")]
IDS = {word: 256 + index for index, word in enumerate(_WORDS)}
GLM_VIDEO = "<|begin_of_video|><|video|><|end_of_video|>"

_TEXT = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": IDS["<|endoftext|>"],
    "bos_token_id": IDS["<bos>"],
    "eos_token_id": IDS["<|endoftext|>"],
}
_BLOCKS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 172}
_SIGLIP = _BLOCKS | {"hidden_size": 144, "patch_size": 14, "layer_norm_eps": 1e-2}
_GLM = {"depth": 2, "num_heads": 2, "intermediate_size": 172, "rms_norm_eps": 1e-5}
_TOKEN = 28**2


class Recipe(NamedTuple):
    vision: dict
    top: dict  # the rest of the config
    processor: object  # makes it from the image processor's settings
    settings: dict
    placeholder: str = "<image>"
    text: dict | None = None


def _tokenizer(**named):
    vocab = {word: index for index, word in enumerate(sorted(ByteLevel.alphabet()) + _WORDS)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocab, merges=[], bos_token="<bos>", extra_special_tokens=named, padding_side="left"
    )
    tokenizer.add_tokens(_WORDS, special_tokens=True)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
    return tokenizer


def _gemma3(**settings):
    words = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    images, tokenizer = (
        transformers.Gemma3ImageProcessor(**settings),
        _tokenizer(image_token="<image>", **words),
    )
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _paligemma(**settings):
    images = transformers.SiglipImageProcessor(**settings, image_seq_length=25)
    return transformers.PaliGemmaProcessor(images, _tokenizer(image_token="<image>"))


def _paddle(**settings):
    images = transformers.PaddleOCRVLImageProcessor(**settings)
    return transformers.PaddleOCRVLProcessor(images, _tokenizer(image_token="<image>"))


def _llava(do_pad=None, **settings):
    images = transformers.CLIPImageProcessor(**settings)
    if do_pad is not None:
        images = transformers.LlavaImageProcessor(do_pad=do_pad, **settings)
    rule = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, _tokenizer(), patch_size=14, **rule)


def _mistral3(**settings):
    images = transformers.PixtralImageProcessor(**settings, patch_size=14)
    sizes = {"patch_size": 14, "spatial_merge_size": 2}
    return transformers.PixtralProcessor(images, _tokenizer(), image_token="<image>", **sizes)


def _glm(classes, vision, **text):
    def processor(**settings):
        size = {"shortest_edge": 2 * _TOKEN, "longest_edge": 96 * _TOKEN}
        return getattr(transformers, f"{classes}Processor")(
            getattr(transformers, f"{classes}ImageProcessor")(**settings),
            _tokenizer(),
            getattr(transformers, f"{classes}VideoProcessor")(size=size, **NORMALISATION),
        )

    words = {"image": "<|image|>", "video": "<|video|>"}
    for kind in ("image", "video"):
        words |= {f"{kind}_start": f"<|begin_of_{kind}|>", f"{kind}_end": f"<|end_of_{kind}|>"}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    return Recipe(
        _GLM | {"out_hidden_size": 64, "image_size": 70} | vision,
        {f"{name}_token_id": IDS[word] for name, word in words.items()},
        processor,
        {"size": {"shortest_edge": 8 * _TOKEN, "longest_edge": 60 * _TOKEN}},
        "<|begin_of_image|><|image|><|end_of_image|>",
        {"rope_parameters": rope | {"partial_rotary_factor": 1.0}} | text,
    )


_IMAGE = {"image_token_index": IDS["<image>"]}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
RECIPES = {
    "glm4v": _glm("Glm4v", {"hidden_size": 256}),
    "glm4v_moe": _glm(
        "Glm46V", {"hidden_size": 256}, **_EXPERTS, use_qk_norm=False, first_k_dense_replace=0
    ),
    "glm46v": _glm("Glm46V", {"hidden_size": 256}),
    # vLLM takes the width of the head's MLP from the language model.
    "glm_ocr": _glm("Glm46V", {"hidden_size": 128}, intermediate_size=192),
    "paddleocr_vl": Recipe(
        _SIGLIP | {"image_size": 75},
        {"image_token_id": IDS["<image>"], "vision_start_token_id": IDS["<start_of_image>"]},
        _paddle,
        {"size": {"shortest_edge": 4 * _TOKEN, "longest_edge": 30 * _TOKEN}},
        "<start_of_image><image><end_of_image>",
        {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 6, 6],
            }
        },
    ),
    "mistral3": Recipe(
        _BLOCKS | {"hidden_size": 128, "patch_size": 14, "image_size": 196, "hidden_act": "silu"},
        _IMAGE,
        _mistral3,
        {"size": {"longest_edge": 196}},
        text={"model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": None},
    ),
    "gemma3": Recipe(
        _SIGLIP | {"image_size": 112, "vision_use_head": False},
        _IMAGE
        | {
            "mm_tokens_per_image": 4,
            "boi_token_index": IDS["<start_of_image>"],
            "eoi_token_index": IDS["<end_of_image>"],
        },
        _gemma3,
        {"size": {"height": 112, "width": 112}},
        "<start_of_image>",
        {"layer_types": ["full_attention"]},
    ),
    "paligemma": Recipe(
        _SIGLIP | {"image_size": 70, "vision_use_head": False},
        _IMAGE | {"projection_dim": 64, "hidden_size": 64},
        _paligemma,
        {"size": {"height": 70, "width": 70}},
    ),
    "llava": Recipe(
        _SIGLIP | {"hidden_size": 128, "image_size": 56, "num_hidden_layers": 3},
        _IMAGE,
        _llava,
        {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}},
    ),
}


def tiny_model(model_type, seed=0, top=None, text=None, **vision):
    """A whole model in fp32, whose answer depends on the picture."""
    recipe = RECIPES[model_type]
    parts = {"vision_config": recipe.vision | vision, "text_config": _TEXT | (recipe.text or {})}
    parts["text_config"] |= text or {}
    fields = deepcopy(parts | recipe.top | {"tie_word_embeddings": False} | (top or {}))
    config = transformers.CONFIG_MAPPING[model_type](**fields)
    config.text_config.tie_word_embeddings = False
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        fill_randomly(dict(model.named_parameters()), torch.Generator().manual_seed(seed))
        model.lm_head.weight[256:] = 0  # a generated placeholder would be taken for a picture
    return with_todays_positions(model).eval()


def with_todays_positions(model):
    """Before 5.23, transformers aligns the corners of PaddleOCR-VL's position table."""
    if model.config.model_type == "paddleocr_vl":
        model.model.visual.vision_model.embeddings.interpolation_align_corners = False
    return model


def whole_processor(model_type, **settings):
    recipe = RECIPES[model_type]
    return recipe.processor(**deepcopy(recipe.settings) | NORMALISATION | settings)

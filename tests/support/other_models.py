"""Small models of the types that reuse a family's tower, each saved with its own processor."""

from copy import deepcopy

import pytest
import torch
import transformers

from mm_encoder_graphs.tower.random_weights import fill_randomly
from tests.support import models
from tests.support.whole_checkpoints import NORMALISATION, Checkpoint, _processor

# Maps each case, named "model_type" or "model_type-variant", to the model type whose tower it has.
CASES = {
    "qwen2_5_omni": "qwen2_5_vl",
    "qwen2_5_omni-thinker": "qwen2_5_vl",
    "qwen3_omni_moe": "qwen3_vl_moe",
    "qwen3_omni_moe-thinker": "qwen3_vl",
    "qwen4_exp": "qwen3_5",
    "qwen4": "qwen3_5",
    "qwen4_moe": "qwen3_5_moe",
    "colqwen2-qwen2_vl": "qwen2_vl",
    "colqwen2-qwen2_5_vl": "qwen2_5_vl",
    "cosmos3_omni": "qwen3_vl",
    "cohere_compass": "qwen3_vl",
}
_OMNI_CLASSES = {"qwen2_5_omni": "Qwen2_5Omni", "qwen3_omni_moe": "Qwen3OmniMoe"}
_TOKENS = {
    "image_token_id": models.IMAGE_TOKEN,
    "video_token_id": models.VIDEO_TOKEN,
    "vision_start_token_id": models.VISION_START,
    "vision_end_token_id": models.VISION_END,
}
# Unlike any default, so that only the checkpoint's own values give the right answer.
_VIDEO_NORMALISATION = {"image_mean": [0.6, 0.2, 0.4], "image_std": [0.3, 0.2, 0.5]}


class OtherCheckpoint(Checkpoint):
    def __init__(self, folder, case, video_normalisation=_VIDEO_NORMALISATION):
        self.folder, self.family = folder, CASES[case]
        self.model_type, _, variant = case.partition("-")
        if self.model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {self.model_type}")
        torch.manual_seed(0)
        self.model = _model(self.model_type, variant, self.family).eval()
        (self.tower,) = (m for name, m in self.model.named_modules() if name.endswith("visual"))
        with torch.no_grad():
            # With transformers' initialisation, the language model would ignore the picture.
            for name, weight in self.model.named_parameters():
                if weight.ndim > 1:
                    weight.normal_(0, weight.shape[-1] ** -0.5)
                if name.endswith("lm_head.weight"):
                    weight[256:] = 0  # a generated placeholder would be taken for a picture
            fill_randomly(dict(self.tower.named_parameters()), torch.Generator().manual_seed(0))
        self.model.save_pretrained(folder)
        self.processor = _own_processor(self.model_type, self.family, video_normalisation)
        self.processor.save_pretrained(folder)


def _model(model_type, variant, family):
    if model_type == "colqwen2":
        config = transformers.ColQwen2Config(vlm_config=models.tiny_config(variant))
        return transformers.ColQwen2ForRetrieval(config)
    parts = {"text_config": _text_config(model_type), "vision_config": models.VISION[family]}
    parts = deepcopy(parts) | _TOKENS
    if model_type not in _OMNI_CLASSES:
        config = transformers.CONFIG_MAPPING[model_type](**parts)
        return transformers.AutoModelForImageTextToText.from_config(config)
    parts["audio_config"] = {
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
        "d_model": 16,
        "output_dim": models.OUT_WIDTH,
        "downsample_hidden_size": 4,
    }
    name = _OMNI_CLASSES[model_type]
    if variant == "thinker":
        config = getattr(transformers, f"{name}ThinkerConfig")(**parts)
        return getattr(transformers, f"{name}ThinkerForConditionalGeneration")(config)
    config = getattr(transformers, f"{name}Config")(thinker_config=parts, enable_audio_output=False)
    return getattr(transformers, f"{name}ForConditionalGeneration")(config)


def _text_config(model_type):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
    if model_type != "qwen2_5_omni":
        rope["mrope_interleaved"] = True
    text = {
        "vocab_size": 300,
        "hidden_size": models.OUT_WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "rope_parameters": {"full_attention": rope} if model_type == "cohere_compass" else rope,
        "bos_token_id": 298,
        "eos_token_id": 299,
    }
    if model_type in ("qwen3_omni_moe", "qwen4_exp", "qwen4_moe"):
        text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
        text["shared_expert_intermediate_size"] = 16
    if model_type.startswith("qwen4"):
        rope["partial_rotary_factor"] = 1.0
        text |= {
            "layer_types": ["full_attention"] * 2,
            "hc_lowrank": 8,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        }
    return text


def _own_processor(model_type, family, video_normalisation):
    qwen = _processor(family, video_normalisation)
    images, tokenizer = qwen.image_processor, qwen.tokenizer
    if model_type == "colqwen2":
        return transformers.ColQwen2Processor(images, tokenizer)
    geometry = {"patch_size": images.patch_size, "size": dict(images.size)}
    if model_type == "cohere_compass":
        return transformers.CohereCompassProcessor(
            image_processor=transformers.CohereCompassImageProcessor(**geometry, **NORMALISATION),
            video_processor=transformers.CohereCompassVideoProcessor(**geometry),
            tokenizer=tokenizer,
        )
    if model_type not in _OMNI_CLASSES:
        return qwen
    words = {
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
        "vision_bos": "<|vision_start|>",
        "vision_eos": "<|vision_end|>",
        "audio": "<|280|>",
        "audio_bos": "<|281|>",
        "audio_eos": "<|282|>",
    }
    named = {f"{name}_token": word for name, word in words.items()}
    return getattr(transformers, f"{_OMNI_CLASSES[model_type]}Processor")(
        image_processor=images,
        video_processor=transformers.Qwen2VLVideoProcessor(**geometry, **video_normalisation),
        feature_extractor=transformers.WhisperFeatureExtractor(),
        tokenizer=type(tokenizer)(tokenizer.get_vocab(), [], extra_special_tokens=named),
    )

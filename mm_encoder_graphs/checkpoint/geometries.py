"""The published towers' shapes by name, for trials and benchmarks without a download."""

from typing import Any


def _qwen3(depth: int, width: int, mlp: int, out: int, *deepstack: int) -> dict[str, Any]:
    fields = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_heads": 12 if width == 768 else 16,
        "out_hidden_size": out,
    }
    return {**fields, "deepstack_visual_indexes": list(deepstack)} if deepstack else fields


def _siglip(depth: int, width: int, mlp: int, image: int, patch: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": depth,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": 12 if width == 768 else 16,
        "image_size": image,
        "patch_size": patch,
    }


def _idefics3(vision: dict[str, Any], scale: int, out: int) -> dict[str, Any]:
    return {"vision_config": vision, "scale_factor": scale, "text_config": {"hidden_size": out}}


def _projected(image: int, out: int, **top: Any) -> dict[str, Any]:
    vision = _siglip(27, 1152, 4304, image, 14) | {"vision_use_head": False}
    return {"vision_config": vision, "text_config": {"hidden_size": out}, **top}


def _llava(image: int, out: int, **vision: Any) -> dict[str, Any]:
    vision |= _siglip(24, 1024, 4096, image, 14)
    return {"vision_config": vision, "text_config": {"hidden_size": out, "rms_norm_eps": 1e-5}}


# Name: (model type, the keys that its adapter reads and that are not transformers' defaults).
GEOMETRIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2-vl-2b": ("qwen2_vl", {"hidden_size": 1536}),
    "qwen2-vl-7b": ("qwen2_vl", {"hidden_size": 3584}),
    "qwen2.5-vl-3b": ("qwen2_5_vl", {"hidden_size": 1280, "out_hidden_size": 2048}),
    "qwen2.5-vl-7b": ("qwen2_5_vl", {"hidden_size": 1280, "out_hidden_size": 3584}),
    "qwen3-vl-2b": ("qwen3_vl", _qwen3(24, 1024, 4096, 2048, 5, 11, 17)),
    "qwen3-vl-4b": ("qwen3_vl", _qwen3(24, 1024, 4096, 2560, 5, 11, 17)),
    "qwen3-vl-8b": ("qwen3_vl", _qwen3(27, 1152, 4304, 4096, 8, 16, 24)),
    "qwen3-vl-32b": ("qwen3_vl", _qwen3(27, 1152, 4304, 5120, 8, 16, 24)),
    "qwen3-vl-30b-a3b": ("qwen3_vl_moe", _qwen3(27, 1152, 4304, 2048, 8, 16, 24)),
    "qwen3-vl-235b-a22b": ("qwen3_vl_moe", _qwen3(27, 1152, 4304, 4096, 8, 16, 24)),
    "qwen3.5-0.8b": ("qwen3_5", _qwen3(12, 768, 3072, 1024)),
    "qwen3.5-4b": ("qwen3_5", _qwen3(24, 1024, 4096, 2560)),
    "qwen3.5-9b": ("qwen3_5", _qwen3(27, 1152, 4304, 4096)),
    "qwen3.5-27b": ("qwen3_5", _qwen3(27, 1152, 4304, 5120)),
    "qwen3.5-35b-a3b": ("qwen3_5_moe", _qwen3(27, 1152, 4304, 2048)),
    "qwen3.5-122b-a10b": ("qwen3_5_moe", _qwen3(27, 1152, 4304, 3072)),
    "qwen3.5-397b-a17b": ("qwen3_5_moe", _qwen3(27, 1152, 4304, 4096)),
    "qwen3.6-35b-a3b": ("qwen3_5_moe", _qwen3(27, 1152, 4304, 2048)),
    "glm-4.1v-9b": ("glm4v", {}),
    "glm-4.5v": ("glm4v_moe", {"intermediate_size": 10944}),
    "glm-ocr": ("glm_ocr", {}),
    "paddleocr-vl": ("paddleocr_vl", {"text_config": {"hidden_size": 1024}}),
    "mistral-small-3.1": ("mistral3", _llava(1540, 5120, hidden_act="silu")),
    "gemma-3-4b": ("gemma3", _projected(896, 2560)),
    "gemma-3-12b": ("gemma3", _projected(896, 3840)),
    "gemma-3-27b": ("gemma3", _projected(896, 5376)),
    "paligemma-3b-224": ("paligemma", _projected(224, 2048, projection_dim=2048)),
    "paligemma-3b-448": ("paligemma", _projected(448, 2048, projection_dim=2048)),
    "llava-1.5-7b": ("llava", _llava(336, 4096)),
    "smolvlm-256m": ("idefics3", _idefics3(_siglip(12, 768, 3072, 512, 16), 4, 576)),
    "smolvlm2-2.2b": ("smolvlm", _idefics3(_siglip(27, 1152, 4304, 384, 14), 3, 2048)),
    "siglip-base-224": ("siglip", _siglip(12, 768, 3072, 224, 16)),
    "siglip-so400m-384": ("siglip", _siglip(27, 1152, 4304, 384, 14)),
}

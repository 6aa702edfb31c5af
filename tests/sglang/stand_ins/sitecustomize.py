"""Python runs this at the start of each of SGLang's processes."""

import pkgutil

from mm_encoder_graphs.integrations import sglang as plug_in
from mm_encoder_graphs.media import limits

plug_in.STATS_SECONDS = 0  # so that every call of our tower shows in the log
limits.MAX_FRAME_TOKENS = 70  # so that the largest test picture is over the encoder's own limit


def iter_modules(path=None, prefix="", every_module=pkgutil.iter_modules):
    """Lists only Qwen's models and processors, since importing all of SGLang's slows start-up."""
    for module in every_module(path, prefix):
        package, _, name = module.name.rpartition(".")
        is_listed = package in ("sglang.srt.models", "sglang.srt.multimodal.processors")
        if not is_listed or name in (
            "qwen_vl",
            "qwen2_vl",
            "qwen2_5_vl",
            "qwen3_vl",
            "qwen3_vl_moe",
            "qwen3_5",
        ):
            yield module


pkgutil.iter_modules = iter_modules

"""The vision encoders of Qwen-VL, SmolVLM and SigLIP under CUDA graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .encoder import VisionEncoder as VisionEncoder
    from .engine.config import CaptureConfig as CaptureConfig
    from .engine.config import capture_sizes as capture_sizes
    from .engine.engine import Stats as Stats
    from .errors import FallbackWarning as FallbackWarning
    from .errors import SelfCheckError as SelfCheckError
    from .integrations.batch_encoder import BatchEncoder as BatchEncoder
    from .integrations.transformers import accelerate as accelerate
    from .integrations.transformers.model_inputs import transformers_inputs as transformers_inputs
    from .integrations.vllm.embeds import vllm_image_embeds as vllm_image_embeds
    from .integrations.vllm.embeds import vllm_video_embeds as vllm_video_embeds
    from .media.picture_files import pages as pages
    from .media.prepared import Prepared as Prepared
    from .media.preprocess import Preprocessor as Preprocessor
    from .output import EncoderOutput as EncoderOutput
    from .output import load_output as load_output
    from .output import save_output as save_output

__version__ = "0.2.0"

# Resolved on first use, so that `--help` and an idle vLLM plug-in do not import torch.
_EXPORTS = {
    "BatchEncoder": ".integrations.batch_encoder",
    "CaptureConfig": ".engine.config",
    "EncoderOutput": ".output",
    "FallbackWarning": ".errors",
    "Prepared": ".media.prepared",
    "Preprocessor": ".media.preprocess",
    "SelfCheckError": ".errors",
    "Stats": ".engine.engine",
    "VisionEncoder": ".encoder",
    "accelerate": ".integrations.transformers",
    "capture_sizes": ".engine.config",
    "load_output": ".output",
    "pages": ".media.picture_files",
    "save_output": ".output",
    "transformers_inputs": ".integrations.transformers.model_inputs",
    "vllm_image_embeds": ".integrations.vllm.embeds",
    "vllm_video_embeds": ".integrations.vllm.embeds",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name], __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_EXPORTS])

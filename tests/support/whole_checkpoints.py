"""Small checkpoints with a processor, as a server needs them, and transformers' answers."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers.video_utils import VideoMetadata

from tests.support import models

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
NEW_TOKENS = 8
FPS = 2
# Unlike any family's default, so that only the checkpoint's own values give the right answer.
NORMALISATION = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    f"{{% if part['type'] == 'text' %}}{{{{ part['text'] }}}}"
    f"{{% elif part['type'] == 'video' %}}{VIDEO}{{% else %}}{IMAGE}{{% endif %}}"
    "{% endfor %}{% endfor %}"
)


def picture(seed, height=96, width=160):
    """Noise over coarse patches of colour, so that pictures differ at every scale."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 200, (2, 3, 3), dtype=np.uint8))
    noise = rng.integers(0, 56, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(coarse.resize((width, height))) + noise)


def clip(seed, frames=4):
    return np.stack([picture(seed + frame, 64, 96) for frame in range(frames)])


@dataclass
class Request:
    images: list = field(default_factory=list)
    video: np.ndarray | None = None
    fps: float = FPS

    @property
    def text(self):
        return "See " + IMAGE * len(self.images) + (VIDEO if self.video is not None else "")

    @property
    def video_metadata(self):
        frames = len(self.video)
        return {
            "total_num_frames": frames,
            "fps": self.fps,
            "duration": frames / self.fps,
            "frames_indices": list(range(frames)),
        }


@dataclass
class Answer:
    tokens: list
    logprobs: list
    margins: list | None = field(default=None, repr=False)  # each token's lead over the runner-up

    def assert_equals(self, wanted):
        """Tokens alone would miss a small error, which seldom changes the likeliest one."""
        assert self.tokens == wanted.tokens, f"{self} is not {wanted}"
        np.testing.assert_allclose(self.logprobs, wanted.logprobs, rtol=0, atol=2e-4)


class Checkpoint:
    """A small model and its processor, saved in `folder`. `tower_seed` changes only the tower."""

    def __init__(self, folder: Path, model_type, tower_seed=0, video_normalisation=None):
        self.folder, self.model_type = folder, model_type
        self.model = _sensitive_model(model_type)
        tower = models.tiny_model(model_type, tower_seed).model.visual
        self.model.model.visual.load_state_dict(tower.state_dict())
        weights = self.model.state_dict()
        if is_moe := model_type == "qwen3_vl_moe":  # vLLM reads only the published layout
            weights |= {k: v.mT.contiguous() for k, v in weights.items() if ".experts." in k}
        self.model.save_pretrained(folder, state_dict=weights, save_original_format=not is_moe)
        _processor(model_type, video_normalisation or NORMALISATION).save_pretrained(folder)

    @cached_property
    def processor(self):
        return transformers.AutoProcessor.from_pretrained(self.folder)

    def answer(self, request):
        media = {"images": request.images or None}
        if request.video is not None:
            metadata = [VideoMetadata(**request.video_metadata)]
            media |= {"videos": [request.video], "video_metadata": metadata}
            media |= {"do_sample_frames": False}
        inputs = self.processor(text=[request.text], return_tensors="pt", **media)
        out = self.model.generate(
            **inputs,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, tokens = torch.cat(out.logits).log_softmax(-1).topk(2)
        best, runner_up = logprobs.T
        return Answer(tokens[:, 0].tolist(), best.tolist(), (best - runner_up).tolist())


def _config(model_type):
    config = models.tiny_config(model_type)
    text = config.text_config
    if model_type == "qwen2_5_vl":
        # vLLM and transformers number the text after a video differently once time outruns space.
        config.vision_config.tokens_per_second = 1
    if model_type.startswith("qwen3"):
        # Published configs have these two. transformers assumes them, and vLLM reads them.
        text.rope_parameters["mrope_interleaved"] = text.norm_topk_prob = True
        text.rope_parameters["mrope_section"] = [6, 5, 5]
    if model_type.startswith("qwen3_5"):
        text.layer_types = ["full_attention"] * 2  # vLLM has no fp32 linear attention on a CPU
    if model_type == "qwen3_5_moe":
        text.shared_expert_intermediate_size = 32
    return config


def _sensitive_model(model_type):
    """With transformers' initialisation, the language model's answer ignores the picture."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_config(model_type)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "visual" not in name and weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
        # Only bytes are ever generated: a placeholder in an answer would be taken for a picture.
        model.lm_head.weight[256:] = 0
    return model


def _processor(model_type, video_normalisation):
    special = {
        models.IMAGE_TOKEN: "<|image_pad|>",
        models.VIDEO_TOKEN: "<|video_pad|>",
        models.VISION_START: "<|vision_start|>",
        models.VISION_END: "<|vision_end|>",
        299: "<|endoftext|>",
    }
    words = sorted(ByteLevel.alphabet()) + [special.get(i, f"<|{i}|>") for i in range(256, 300)]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: index for index, word in enumerate(words)},
        merges=[],
        extra_special_tokens=list(special.values()),
    )
    is_qwen3 = model_type.startswith("qwen3")
    patch = 16 if is_qwen3 else 14
    token = (2 * patch) ** 2

    def settings(tokens):
        size = {"shortest_edge": token, "longest_edge": tokens * token}
        return {"patch_size": patch, "temporal_patch_size": 2, "merge_size": 2, "size": size}

    family = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(model_type, "Qwen3VL")
    videos = transformers.Qwen3VLVideoProcessor if is_qwen3 else transformers.Qwen2VLVideoProcessor
    return getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**settings(100), **NORMALISATION),
        video_processor=videos(**settings(100 if is_qwen3 else 16), **video_normalisation),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )

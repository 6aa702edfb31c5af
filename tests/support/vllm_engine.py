"""A real vLLM engine inside the test's own process."""

import json
import logging
import os
from contextlib import contextmanager
from unittest import mock
from weakref import WeakSet

import torch
import vllm
from safetensors.torch import save_file
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import registry

from mm_encoder_graphs.integrations.vllm import models, register
from tests.support.whole_checkpoints import NEW_TOKENS, Answer

OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.05,
    # With these off, a repeated picture reaches the tower again.
    "enable_prefix_caching": False,
    "mm_processor_cache_gb": 0,
}


class Engine:
    def __init__(self, llm, records):
        self.llm, self._records = llm, records

    @property
    def model(self):
        return self.llm.apply_model(lambda model: model)[0]

    def stats(self):
        return self.llm.collective_rpc("encoder_stats")[0]

    def replays(self):
        """Each rank's count of replays, or None for a rank that has no tower of ours."""
        return [stats and stats["replays"] for stats in self.llm.collective_rpc("encoder_stats")]

    def logged(self, level):
        """The messages that the plug-in has logged at this level."""
        return [record.getMessage() for record in self._records if record.levelname == level]

    def answers(self, *requests, **options):
        return self.generate([prompt_for(request) for request in requests], **options)

    def generate(self, prompts, **options):
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0
        )
        answers = []
        for result in self.llm.generate(prompts, greedy, use_tqdm=False, **options):
            out = result.outputs[0]
            steps = zip(out.token_ids, out.logprobs, strict=True)
            answers.append(Answer(list(out.token_ids), [step[id_].logprob for id_, step in steps]))
        return answers


def prompt_for(request):
    media = {"image": request.images} if request.images else {}
    if request.video is not None:
        media["video"] = (request.video, request.video_metadata | {"do_sample_frames": False})
    return {"prompt": request.text, "multi_modal_data": media}


def save_lora(folder):
    """An adapter for Qwen3-VL's language model that also names the tower."""
    layers = {
        "language_model.layers.0.self_attn.o_proj": (64, 64),
        "visual.blocks.0.mlp.linear_fc1": (144, 172),
    }
    torch.manual_seed(0)
    weights = {}
    for layer, (inputs, outputs) in layers.items():
        weights[f"base_model.model.model.{layer}.lora_A.weight"] = torch.randn(8, inputs) / 8
        weights[f"base_model.model.model.{layer}.lora_B.weight"] = torch.randn(outputs, 8)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj", "linear_fc1"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@contextmanager
def engine(checkpoint, switch, environment=None, **options):
    """`switch` is the value of MM_ENCODER_GRAPHS."""
    llm, records = None, []

    def keep(record):
        records.append(record)
        return True

    # A filter, since vLLM drops the handlers of its loggers when it sets up logging.
    logger = logging.getLogger("vllm.mm_encoder_graphs")
    logger.addFilter(keep)
    # vLLM loads plug-ins, resolves a model's class and gives a warning once in a process.
    vllm.logger._print_warning_once.cache_clear()
    vllm.logger._print_info_once.cache_clear()
    with (
        mock.patch.dict(os.environ, {"MM_ENCODER_GRAPHS": str(switch), **(environment or {})}),
        mock.patch.dict(vllm.ModelRegistry.models),
        mock.patch.object(BaseModelLoader, "create_model", BaseModelLoader.create_model),
        mock.patch.object(models, "_towers", WeakSet()),  # an earlier test may still hold one
        mock.patch.dict(loader_utils._MODEL_ARCH_BY_HASH, clear=True),
        # Unpatched, vLLM starts a process and imports itself again to inspect each model class.
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(torch, "set_num_threads", torch.set_num_threads),
    ):
        try:
            register()
            llm = vllm.LLM(str(checkpoint.folder), **OPTIONS | options)
            yield Engine(llm, records)
        finally:
            logger.removeFilter(keep)
            if llm is not None:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()

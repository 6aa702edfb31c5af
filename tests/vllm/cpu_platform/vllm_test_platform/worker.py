import os
from dataclasses import asdict

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import lifecycle, plan
from vllm.v1.worker.cpu_worker import CPUWorker

from . import operators

operators.install()


class Worker(CPUWorker):
    def encoder_stats(self):
        """This rank's counters, for `collective_rpc`; None where the tower is vLLM's own."""
        encoder = getattr(getattr(self.get_model(), "visual", None), "encoder", None)
        return encoder and asdict(encoder.stats())

    def load_by_plan(self, folder):
        """Load as the NCCL transfer does. Returns the names that the traced plan writes itself."""
        model, weights = self.get_model(), load_file(f"{folder}/model.safetensors")
        declared = [ParamMeta(name, w.dtype, tuple(w.shape)) for name, w in weights.items()]
        with set_current_vllm_config(self.vllm_config):
            lifecycle.start_reload(model)
            planned = plan.plan_loads(model, declared)
            direct = [name for name in weights if planned.get_dest(name)]
            plan.load_planned(model, planned, weights.items())
            lifecycle.finish_reload(model, self.model_config, torch.device("cpu"))
        self.reset_encoder_cache()
        return direct

    def load_model(self, **options):
        if os.environ.get("MM_ENCODER_GRAPHS_TEST_QUANTISED_RANK") == str(self.rank):
            from vllm.model_executor.layers.linear import UnquantizedLinearMethod

            UnquantizedLinearMethod.__name__ = "Pretended"  # the plug-in goes by this name
        super().load_model(**options)

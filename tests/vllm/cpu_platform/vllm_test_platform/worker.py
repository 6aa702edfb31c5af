from dataclasses import asdict

from vllm.v1.worker.cpu_worker import CPUWorker

from . import operators

operators.install()


class Worker(CPUWorker):
    def encoder_stats(self):
        """This rank's counters, for `collective_rpc`; None where the tower is vLLM's own."""
        encoder = getattr(getattr(self.get_model(), "visual", None), "encoder", None)
        return encoder and asdict(encoder.stats())

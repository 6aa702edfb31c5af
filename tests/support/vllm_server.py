"""A real `vllm serve` on loopback."""

import contextlib
import sys
from pathlib import Path

from PIL import Image

from tests.support.servers import Server, free_port, png, running
from tests.support.whole_checkpoints import NEW_TOKENS, Answer

VLLM = str(Path(sys.executable).with_name("vllm"))
ARGUMENTS = f"""
    --host 127.0.0.1 --served-model-name tiny --dtype float32
    --max-model-len 512 --max-num-batched-tokens 512 --max-num-seqs 4
    --kv-cache-memory-bytes {16 << 20} --gpu-memory-utilization 0.05
    --enforce-eager --no-enable-prefix-caching
""".split()


class Vllm(Server):
    def on_every_rank(self, method, **kwargs):
        return self.send("/collective_rpc", {"method": method, "kwargs": kwargs})["results"]

    def replays(self):
        """Each rank's count of replays, or None for a rank that has no tower of ours."""
        return [stats and stats["replays"] for stats in self.on_every_rank("encoder_stats")]

    def answer(self, request):
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(image)}"}}
            for image in request.images
        ]
        if request.video is not None:
            # vLLM's form for a list of frames. It opens each by its content, so they are lossless.
            frames = ",".join(png(Image.fromarray(frame)) for frame in request.video)
            url = f"data:video/jpeg;base64,{frames}"
            parts.append({"type": "video_url", "video_url": {"url": url}})
        return self.chat(parts)

    def chat(self, parts):
        body = {
            "model": "tiny",
            "messages": [{"role": "user", "content": [{"type": "text", "text": "See "}, *parts]}],
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            **dict.fromkeys(("ignore_eos", "logprobs", "return_token_ids"), True),
        }
        (choice,) = self.send("/v1/chat/completions", body)["choices"]
        return Answer(choice["token_ids"], [s["logprob"] for s in choice["logprobs"]["content"]])


@contextlib.contextmanager
def serve(checkpoint, switch, log_path, *arguments):
    """`switch` is the value of MM_ENCODER_GRAPHS."""
    port = free_port()
    environment = {
        "MM_ENCODER_GRAPHS": str(switch),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        "VLLM_LOG_STATS_INTERVAL": "0.1",
    }
    command = [VLLM, "serve", str(checkpoint.folder), *ARGUMENTS, "--port", str(port), *arguments]
    with running(command, environment, log_path) as process:
        server = Vllm(port, log_path)
        server.wait_until_ready(process)
        yield server

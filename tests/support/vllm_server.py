"""A real `vllm serve` on loopback."""

import base64
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from PIL import Image

from tests.support.whole_checkpoints import NEW_TOKENS, Answer

START_SECONDS, REQUEST_SECONDS = 900, 300
VLLM = str(Path(sys.executable).with_name("vllm"))
ARGUMENTS = [
    *("--host", "127.0.0.1", "--served-model-name", "tiny", "--dtype", "float32"),
    *("--max-model-len", "512", "--max-num-batched-tokens", "512", "--max-num-seqs", "4"),
    *("--kv-cache-memory-bytes", str(16 << 20), "--gpu-memory-utilization", "0.05"),
    *("--enforce-eager", "--no-enable-prefix-caching"),
]
_without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port, log_path):
        self.port, self._log_path = port, log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def send(self, path, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _without_proxies.open(request, timeout=REQUEST_SECONDS) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error}: {error.read()}\n{self.log[-6000:]}") from None

    def on_every_rank(self, method, **kwargs):
        return self.send("/collective_rpc", {"method": method, "kwargs": kwargs})["results"]

    def replays(self):
        """By rank; None for one that has no tower of ours."""
        return [stats and stats["replays"] for stats in self.on_every_rank("encoder_stats")]

    def answer(self, request):
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_png(image)}"}}
            for image in request.images
        ]
        if request.video is not None:
            # vLLM's form for a list of frames. It opens each by its content, so they are lossless.
            frames = ",".join(_png(Image.fromarray(frame)) for frame in request.video)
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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MM_ENCODER_GRAPHS": str(switch),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        "VLLM_LOG_STATS_INTERVAL": "0.1",
    }
    command = [VLLM, "serve", str(checkpoint.folder), *ARGUMENTS, "--port", str(port), *arguments]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        server = Server(port, log_path)
        _wait_until_ready(server, process)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its engine and workers too
        process.wait()


def _wait_until_ready(server, process):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if "Application startup complete" in server.log:
            with contextlib.suppress(OSError):
                return server.send("/health")
        time.sleep(0.5)
    raise AssertionError(f"the server did not start:\n{server.log[-12000:]}")


def _png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()

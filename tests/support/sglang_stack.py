"""A real SGLang in processes of its own: `sglang.Engine`, or `sglang serve` on loopback."""

import contextlib
import json
import os
import pickle
import re
import sys
from functools import partial
from itertools import cycle, islice
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tests.support.media_files import write_video
from tests.support.servers import ADMIN_KEY, REQUEST_SECONDS, Server, free_port, png, running
from tests.support.whole_checkpoints import NEW_TOKENS, Answer, Request, clip, picture

SGLANG = str(Path(sys.executable).with_name("sglang"))
FPS = 24  # SGLang does not tell Qwen2.5-VL's processor the rate, and it assumes this one
EVERY_FRAME = {"fps": FPS, "min_pixels": 1}  # keeps each frame's size too, as transformers does
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "context_length": 1024,
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "disable_overlap_schedule": True,
    "log_level": "info",
    "mm_process_config": {"video": EVERY_FRAME},
}


class Sglang(Server):
    def ranks_ready(self):
        return self.log.count("mm_encoder_graphs ready")

    def counts(self):
        """(replays, tokens, eager items) of each rank that has encoded, by its log prefix."""
        line = r"\[\S+ [\d:]+ ?(.*?)\] mm_encoder_graphs so far: (\d+) r\S+ (\d+) .* (\d+) eager"
        return {rank: tuple(map(int, counts)) for rank, *counts in re.findall(line, self.log)}

    def tokens(self):
        return sum(tokens for _, tokens, _ in self.counts().values())

    def generate(self, prompt, **fields):
        return self.send("/generate", {"text": prompt, **fields})

    def answer(self, request):
        images = [f"data:image/png;base64,{png(image)}" for image in request.images]
        path = self._log_path.with_name("video.mp4")
        videos = None if request.video is None else [str(write_video(path, request.video, FPS))]
        result = self.generate(
            request.text,
            image_data=images or None,
            video_data=videos,
            sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
            return_logprob=True,
        )
        logprobs, tokens, _ = zip(*result["meta_info"]["output_token_logprobs"], strict=True)
        return Answer(list(tokens), list(logprobs))

    def check(self, checkpoint, request):
        """The answer is transformers', and our tower encoded its media."""
        before = self.tokens()
        self.answer(request).assert_equals(checkpoint.answer(request))
        assert self.tokens() > before


class Engine(Sglang):
    """Forwards any other method call to the `sglang.Engine` at the other end of a pipe."""

    def __init__(self, connection, log_path):
        super().__init__(None, log_path)
        self._connection = connection

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *args, **kwargs):
        # Not `send`, which would pass tensors as handles that only a child of ours could open.
        self._connection.send_bytes(pickle.dumps((method, args, kwargs)))
        return self.receive()

    def receive(self):
        with contextlib.suppress(EOFError):
            if self._connection.poll(3 * REQUEST_SECONDS):
                if isinstance(result := self._connection.recv(), Exception):
                    raise result
                return result
        raise AssertionError(f"the engine has stopped:\n{self.log[-12000:]}")

    def generate(self, prompt, **fields):
        return self._call("generate", prompt, **fields)


def mixed_requests():
    """SGLang has resizing rules of its own, but at these sizes only transformers resizes."""
    videos = [clip(seed, frames)[:, :56, :84] for seed, frames in ((4, 6), (11, 4))]
    return [
        Request([picture(0)]),
        Request([picture(1, 64, 64), picture(2, 160, 96), picture(3, 32, 200)]),
        Request([picture(20, 280, 280)]),  # more than the largest graph holds
        Request(video=videos[0], fps=FPS),
        Request([picture(10)], videos[1], fps=FPS),
    ]


def _environment(switch, options):
    environment = {"MM_ENCODER_GRAPHS": str(switch)}
    if (ranks := options.get("tp_size", 1) * options.get("dp_size", 1)) > 1:
        cores = cycle(map(str, sorted(os.sched_getaffinity(0))))
        environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(islice(cores, ranks))
    return environment


@contextlib.contextmanager
def engine(checkpoint, switch, log_path, **options):
    """`switch` is the value of MM_ENCODER_GRAPHS."""
    ours, theirs = Pipe()
    command = [sys.executable, "-m", __name__, str(theirs.fileno())]
    environment = _environment(switch, options)
    # An idle `sglang.Engine` does not end on SIGTERM, so there is nothing to wait for.
    with ours, running(command, environment, log_path, stop_seconds=0, pass_fds=[theirs.fileno()]):
        theirs.close()
        ours.send({"model_path": str(checkpoint.folder), **OPTIONS, **options})
        started = Engine(ours, log_path)
        started.receive()
        yield started


def command_line(checkpoint, port, options):
    command = [SGLANG, "serve", "--model-path", str(checkpoint.folder)]
    for name, value in {"host": "127.0.0.1", "port": port, **OPTIONS, **options}.items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(value if isinstance(value, str) else json.dumps(value))
    return command


@contextlib.contextmanager
def serve(checkpoint, switch, log_path, **options):
    server = Sglang(free_port(), log_path)
    command = command_line(
        checkpoint, server.port, {"admin_api_key": ADMIN_KEY, "skip_server_warmup": True, **options}
    )
    with running(command, _environment(switch, options), log_path) as process:
        server.wait_until_ready(process)
        yield server


def _answer_calls(connection):
    import sglang

    llm = sglang.Engine(**connection.recv())
    connection.send(None)
    while True:
        method, args, kwargs = connection.recv()
        try:
            result = getattr(llm, method)(*args, **kwargs)
        except Exception as error:
            result = RuntimeError(repr(error))
        connection.send(result)


if __name__ == "__main__":
    _answer_calls(Connection(int(sys.argv[1])))

"""A decoder that misbehaves as a file's name says. Workers import it, and see no test's patches."""

import logging
import os
import resource
import signal
import time
from pathlib import Path

from mm_encoder_graphs.batch import decoders

_decode = decoders.decode


def use_faulty_decoder(monkeypatch):
    monkeypatch.setattr(decoders, "decode", faulty_decode)


def faulty_decode(preprocessor, spec, sampling, name, file, heartbeat):
    _misbehave(Path(name).stem.rpartition("-")[2], name, heartbeat)
    return _decode(preprocessor, spec, sampling, name, file, heartbeat)


def _misbehave(fault, name, heartbeat):
    match fault:
        case "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        case "exit":
            os._exit(3)
        case "killed" if not Path("killed").exists():
            Path("killed").touch()
            signal.raise_signal(signal.SIGKILL)
        case "hang":
            signal.raise_signal(signal.SIGINT)  # a terminal's Ctrl-C reaches the workers too
            Path("pid.new").write_text(str(os.getpid()))
            Path("pid.new").rename("pid")
            signal.pause()
        case "slow":  # like a long video, whose decoder polls its stop event
            for _ in range(150):
                heartbeat.is_set()
                time.sleep(0.01)
        case "warn":
            logging.getLogger("mm_encoder_graphs.media").warning("%s: only page one", name)


def hung_worker():
    """Waits until a worker hangs, and returns its process id."""
    for _ in range(12_000):
        if Path("pid").exists():
            break
        time.sleep(0.01)
    return int(Path("pid").read_text())


class UnloadableDecoder:
    """Ends the worker that unpickles it."""

    def __call__(self, *arguments):
        raise AssertionError

    def __reduce__(self):
        return os._exit, (1,)

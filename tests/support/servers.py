"""What the tests of vLLM and SGLang share: a server's processes, its log, and HTTP on loopback."""

import base64
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

START_SECONDS, REQUEST_SECONDS = 900, 300
ADMIN_KEY = "test"  # SGLang reloads weights only on a server that has one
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
            {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"},
        )
        try:
            with _without_proxies.open(request, timeout=REQUEST_SECONDS) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error}: {error.read()}\n{self.log[-6000:]}") from None

    def wait_until_ready(self, process):
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if "Application startup complete" in self.log:
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", self.port)),
                ):
                    return
            time.sleep(0.5)
        raise AssertionError(f"the server did not start:\n{self.log[-12000:]}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, environment, log_path, stop_seconds=15, **options):
    """`stop_seconds` is the time that the process gets to stop by itself."""
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(stop_seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its engine and workers too
        process.wait()


def png(image):
    """Returns the image as a base64-encoded PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()

from multiprocessing import forkserver
from pathlib import Path

import pytest

from tests.support.media_files import write_image
from tests.support.media_jobs import MODEL_TYPE, encode


@pytest.fixture
def model(checkpoint, tmp_path, monkeypatch):
    """A small checkpoint's folder. Also makes an empty folder the working folder."""
    monkeypatch.chdir(tmp_path)
    return checkpoint(MODEL_TYPE)


@pytest.fixture
def forks_share_the_fork_server(model, monkeypatch):
    """A fork could not check on the tests' server, which is not its child."""
    encode(model, write_image(Path("a.png")), out="starts-the-fork-server")
    for owner in (forkserver, forkserver.ForkServer):
        monkeypatch.setattr(owner, "ensure_running", lambda *_: None)

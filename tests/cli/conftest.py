import pytest

from tests.support.media_jobs import MODEL_TYPE


@pytest.fixture
def model(checkpoint, tmp_path, monkeypatch):
    """A small checkpoint's folder. Also makes an empty folder the working folder."""
    monkeypatch.chdir(tmp_path)
    return checkpoint(MODEL_TYPE)

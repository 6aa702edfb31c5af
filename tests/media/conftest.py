import logging

import pytest


@pytest.fixture
def av(set_threads):
    set_threads(3)
    return pytest.importorskip("av")


@pytest.fixture
def path(tmp_path, av):
    return tmp_path / "clip"


@pytest.fixture
def warnings(caplog):
    """warnings() returns our warnings that have been logged since its last call."""

    def take():
        ours = [each for each in caplog.records if each.name.startswith("mm_encoder_graphs")]
        found = [each.getMessage() for each in ours if each.levelno == logging.WARNING]
        caplog.clear()
        return found

    return take

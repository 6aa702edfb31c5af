"""Trained checkpoints from the hub, and real photos to show them."""

import os
import subprocess
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
from huggingface_hub import constants

SMOLVLM, SIGLIP = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip-base-patch16-224"
_REFUSED = 3
_DOWNLOAD = f"""
import sys
from huggingface_hub import errors, snapshot_download

try:
    patterns = ["*.json", "*.jinja", "*.model", "*.txt", "model.safetensors"]
    print(snapshot_download(sys.argv[1], allow_patterns=patterns))
except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
    print(type(error).__name__)
    sys.exit({_REFUSED})
"""


def photo(name):
    """scikit-image ships these, and its documentation credits each; all are free to use."""
    return Path(str(files("skimage") / "data" / name))


def online(**variables):
    """The environment of a child process that may use the hub, with the user's own cache."""
    hub = {"HF_HUB_OFFLINE": os.environ["USERS_HF_HUB_OFFLINE"]}
    return os.environ | hub | {"HF_HUB_CACHE": constants.HF_HUB_CACHE} | variables


@cache
def _download(name):
    command = [sys.executable, "-c", _DOWNLOAD, name]
    return subprocess.run(command, env=online(), capture_output=True, text=True)


def trained_folder(name):
    """The checkpoint's folder. huggingface_hub alone fetches it, so no error of ours can skip."""
    done = _download(name)
    if done.returncode == _REFUSED:
        pytest.skip(f"the hub is unreachable, or refuses {name} ({done.stdout.strip()})")
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.splitlines()[-1])

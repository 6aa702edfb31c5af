import os
import subprocess
import sys
import sysconfig
import venv
from importlib.resources import files
from pathlib import Path

import pytest
import torch

from mm_encoder_graphs import VisionEncoder, load_output

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_encode_works_outside_the_checkout(checkpoint, tmp_path, source):
    (temporary := tmp_path / ("longer than a socket allows " * 4).replace(" ", "-")).mkdir()

    def run(*command):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment["TMPDIR"] = str(temporary)
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    # The new environment borrows this one's packages, pip too. A folder named in a .pth file does
    # not have its own .pth files read, so an editable install of the checkout is out of reach.
    home = tmp_path / "environment"
    venv.create(home)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(home / "bin/python", "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement)
    where = run(home / "bin/python", "-c", "import mm_encoder_graphs as m; print(m.__file__)")
    assert Path(where.strip()).is_relative_to(home)

    model, photograph = checkpoint("qwen3_vl"), str(files("skimage") / "data" / "chelsea.png")
    options = "--out=out", "--device=cpu", "--config=latency"  # a profile is a data file
    run(home / "bin/mm-encoder-graphs", "encode", model, photograph, *options)
    with VisionEncoder.from_pretrained(model, "cpu") as encoder:
        wanted = encoder.encode_images([photograph]).embeddings
    stored = load_output(tmp_path / "out" / "chelsea.png.safetensors")
    torch.testing.assert_close(stored.embeddings, wanted)

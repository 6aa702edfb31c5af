"""What a new user does first: in fresh processes, with hub names and the real hub."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from mm_encoder_graphs import load_output
from tests.support.docs import ROOT, code_blocks
from tests.support.trained import SIGLIP, SMOLVLM, online, photo, trained_folder

pytestmark = pytest.mark.trained
DEMO = ROOT / "scripts/demo.sh"
COMMAND = Path(sys.executable).with_name("mm-encoder-graphs")


def run(*command, cwd=None, **variables):
    environment = online(**variables)
    environment.pop("TRITON_INTERPRET", None)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def printed_by(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def worst_error(printed):
    return float(re.search(r"ours: worst token (\S+),", printed)[1])


def test_the_first_command_answers_about_the_photo():
    trained_folder(SMOLVLM)
    assert code_blocks("README.md", "sh")[0].startswith("scripts/demo.sh ")
    printed = printed_by(DEMO, "--device=cpu")
    assert "Embeddings: [832, 576]" in printed
    assert re.search(r"ours [\d,.]+ ms, transformers [\d,.]+ ms", printed)
    assert worst_error(printed) <= 1e-4
    assert re.search(r"^Answer: .*\bcat\b", printed, re.M)


def test_the_demo_takes_another_model_and_picture():
    trained_folder(SIGLIP)
    printed = printed_by(DEMO, SIGLIP, "--picture", photo("astronaut.png"), "--device=cpu")
    assert worst_error(printed) <= 1e-4
    assert "Answer: a photo of a person" in printed


def test_without_the_hub_the_demo_names_the_command_that_needs_none(tmp_path):
    done = run(DEMO, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert f"cannot get config.json of {SMOLVLM}" in done.stderr
    assert "scripts/demo.sh random:qwen3-vl-2b" in done.stderr


def test_the_readmes_program_prints_what_the_readme_shows(tmp_path):
    trained_folder(SMOLVLM)
    Image.open(photo("chelsea.png")).save(tmp_path / "cat.jpg")
    (program,), (*_, shown) = code_blocks("README.md"), code_blocks("README.md", "text")
    assert printed_by(sys.executable, "-c", program, cwd=tmp_path) == shown


def test_the_commands_take_a_hub_name_and_then_work_offline(tmp_path):
    trained_folder(SIGLIP)
    assert "43 graphs" in printed_by(COMMAND, "plan", SIGLIP)
    assert printed_by(COMMAND, "check", SIGLIP, "--device=cpu").count(" ok") == 3
    tune = "tune", SIGLIP, "--device=cpu", "--out", tmp_path / "table.json"
    assert "wrote" in printed_by(COMMAND, *tune)
    encode = "encode", SIGLIP, photo("coffee.png"), "--out", tmp_path, "--device=cpu"
    printed_by(COMMAND, *encode, HF_HUB_OFFLINE="1")
    assert load_output(tmp_path / "coffee.png.safetensors").embeddings.shape == (1, 768)

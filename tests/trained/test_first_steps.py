"""What a new user does first: in fresh processes, with hub names and the real hub."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from mm_encoder_graphs import load_output
from tests.support.docs import ROOT, code_blocks
from tests.support.shards import write_parquet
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


def test_the_first_command_answers_about_a_photo(tmp_path):
    trained_folder(SMOLVLM)
    assert code_blocks("README.md", "sh")[0].startswith("scripts/demo.sh ")
    # A strip has 5 tiles where the whole photo has 13, and each takes seconds.
    Image.open(photo("chelsea.png")).crop((0, 70, 451, 182)).save(tmp_path / "eyes.png")
    printed = printed_by(DEMO, "--picture", tmp_path / "eyes.png", "--device=cpu")
    assert "Embeddings: [320, 576]" in printed
    assert re.search(r"ours [\d,.]+ ms, transformers [\d,.]+ ms", printed)
    assert worst_error(printed) <= 1e-4
    assert re.search(r"^Answer: .*\bcat\b", printed, re.M)


def test_the_demo_shows_another_model_its_own_photo():
    trained_folder(SIGLIP)
    printed = printed_by(DEMO, SIGLIP, "--device=cpu")
    assert worst_error(printed) <= 1e-4
    assert "Answer: a photo of a cat" in printed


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
    commands = [["plan", SIGLIP], ["check", SIGLIP, "--device=cpu"]]
    commands.append(["tune", SIGLIP, "--device=cpu", "--out=table.json"])
    program = f"from mm_encoder_graphs.cli import main; assert not any(map(main, {commands}))"
    printed = printed_by(sys.executable, "-c", program, cwd=tmp_path)
    assert "43 graphs" in printed
    assert printed.count(" ok") == 3
    assert (tmp_path / "table.json").is_file()
    encode = "encode", SIGLIP, photo("coffee.png"), "--out", tmp_path, "--device=cpu"
    printed_by(COMMAND, *encode, HF_HUB_OFFLINE="1")
    assert load_output(tmp_path / "coffee.png.safetensors").embeddings.shape == (1, 768)


def test_a_text_search_over_a_parquet_shard_finds_the_right_pictures(tmp_path):
    trained_folder(SIGLIP)
    names = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "text.png"]
    cells = [{"bytes": photo(name).read_bytes(), "path": name} for name in names]
    shard = write_parquet(tmp_path / "photos.parquet", {"image": cells})
    queries = {"a rocket": "rocket.jpg", "a cat": "chelsea.png", "a cup of espresso": "coffee.png"}
    program = sys.executable, ROOT / "examples/text_search.py"
    printed = printed_by(*program, shard, tmp_path / "out", *queries, CUDA_VISIBLE_DEVICES="")
    assert dict(re.findall(r"(.*): (\S+) \(", printed)) == queries

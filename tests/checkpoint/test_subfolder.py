"""A model in a subfolder, with its preprocessor settings elsewhere."""

import shutil
from pathlib import Path

import pytest
import transformers

from mm_encoder_graphs import VisionEncoder, accelerate, load_output
from mm_encoder_graphs.checkpoint import open_checkpoint
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.errors import CheckpointError
from tests.support.accelerated import our_warnings
from tests.support.models import assert_matches, expected, tiny_model
from tests.support.pipelines import (
    MAX_PIXELS,
    PROCESSOR,
    save_index,
    save_pipeline,
    save_processor,
)
from tests.support.whole_checkpoints import picture


@pytest.fixture
def root(tmp_path):
    save_pipeline(tmp_path / "pipeline")
    return tmp_path / "pipeline"


def wanted(root, tower="qwen2_vl"):
    processor = transformers.Qwen2VLImageProcessor.from_pretrained(root / "processor")
    return expected(tower, *processor([picture(0)], return_tensors="pt").values())


def max_pixels(*arguments, **options):
    return open_checkpoint(*arguments, **options).preprocessor().image_processor.size.longest_edge


@pytest.mark.parametrize("subfolder", ["text_encoder", "./text_encoder/", Path("text_encoder")])
def test_a_pipelines_text_encoder_gets_its_processors_settings(root, subfolder, caplog):
    with VisionEncoder.from_pretrained(root, "cpu", subfolder=subfolder) as encoder:
        assert_matches(encoder.encode_images([picture(0)]), wanted(root))
    assert our_warnings(caplog) == []


def test_a_component_may_be_given_by_its_own_path(root, monkeypatch):
    assert max_pixels(root / "text_encoder") == MAX_PIXELS
    monkeypatch.chdir(root / "text_encoder")
    assert max_pixels(".") == MAX_PIXELS


def test_a_sibling_folder_is_not_read_unless_it_belongs_to_the_checkpoint(root):
    (root / "model_index.json").unlink()
    assert max_pixels(root / "text_encoder") == 1003520
    assert max_pixels(root, subfolder="text_encoder") == MAX_PIXELS


def test_the_nearest_settings_win(root):
    outer = root.parent
    save_processor(outer, 9000)
    assert max_pixels(outer, subfolder="pipeline/text_encoder") == MAX_PIXELS
    shutil.rmtree(root / "processor")
    assert max_pixels(outer, subfolder="pipeline/text_encoder") == 9000
    save_processor(root / "text_encoder", 8000)
    assert max_pixels(outer, subfolder="pipeline/text_encoder") == 8000


def test_the_index_says_where_the_processor_is(root):
    save_processor(root / "tokenizer", 8000)
    save_index(root, tokenizer=PROCESSOR, processor=["transformers", "CLIPProcessor"])
    assert max_pixels(root, subfolder="text_encoder") == 8000

    save_processor(root / "tokenizer_2", 9000)
    shutil.copytree(root / "text_encoder", root / "text_encoder_2")
    save_index(root, tokenizer=PROCESSOR, tokenizer_2=PROCESSOR)
    assert max_pixels(root, subfolder="text_encoder") == 8000
    assert max_pixels(root, subfolder="text_encoder_2") == 9000

    save_index(root, tokenizer=PROCESSOR, processor=PROCESSOR)
    with pytest.raises(CheckpointError, match=r"several processors \(tokenizer, processor\)"):
        max_pixels(root, subfolder="text_encoder")


@pytest.mark.parametrize(
    ("subfolder", "message"),
    [
        (None, "is a diffusers pipeline; name the subfolder .* such as text_encoder"),
        ("encoder", "has no subfolder 'encoder'"),
        ("processor", r"pipeline/processor has no config\.json"),
        ("vae", "pipeline/vae is not usable: model_type is None"),
        ("../pipeline/text_encoder", "lies outside the checkpoint"),
        ("/text_encoder", "lies outside the checkpoint"),
        (3, "subfolder must be a string, not int"),
    ],
)
def test_a_wrong_subfolder(root, subfolder, message):
    with pytest.raises(CheckpointError, match=message):
        VisionEncoder.from_pretrained(root, "cpu", subfolder=subfolder)


def test_random_weights_have_no_subfolder():
    with pytest.raises(CheckpointError, match="no subfolder"):
        open_checkpoint("random:qwen2-vl-2b", subfolder="text_encoder")


@pytest.mark.parametrize("by_path", [True, False], ids=["as diffusers loads it", "by subfolder"])
def test_accelerate_finds_the_settings(root, by_path, caplog):
    load = transformers.AutoModelForImageTextToText.from_pretrained
    model = load(root / "text_encoder") if by_path else load(root, subfolder="text_encoder")
    with accelerate(model) as encoder:
        assert_matches(encoder.encode_images([picture(0)]), wanted(root))
    assert our_warnings(caplog) == []
    save_processor(root / "text_encoder", 8000)
    with accelerate(model) as encoder:
        assert encoder.preprocessor.image_processor.size.longest_edge == 8000


def test_the_commands_take_it_and_record_it(root, tmp_path, capsys):
    other = tiny_model("qwen2_vl", seed=1)
    other.save_pretrained(root / "tuned")
    picture(0).save(path := tmp_path / "a.png")
    for subfolder, tower in (("text_encoder", "qwen2_vl"), ("tuned", other.model.visual)):
        model = [str(root), "--subfolder", subfolder, "--device", "cpu"]
        assert main(["encode", *model, str(path), "--out", str(tmp_path / subfolder)]) == 0
        stored = load_output(tmp_path / subfolder / "a.png.safetensors")
        assert_matches(stored, wanted(root, tower))
        assert stored.metadata["model"] == f"{root}/{subfolder}"
    assert main(["check", *model]) == main(["plan", *model]) == 0
    assert f"{root}/tuned: qwen2_vl" in capsys.readouterr().out


def test_accelerate_does_not_guess_the_models_folder(tmp_path):
    for folder, pixels in ((tmp_path, 8000), (tmp_path / "tuned", 9000)):
        tiny_model("qwen2_vl").save_pretrained(folder)
        save_processor(folder, pixels)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, subfolder="tuned")
    with accelerate(model) as encoder, pytest.raises(ValueError, match="may be any of 2"):
        encoder.encode_images([picture(0)])
    save_processor(tmp_path, 9000)
    with accelerate(model) as encoder:
        assert encoder.preprocessor.image_processor.size.longest_edge == 9000


def test_a_component_that_links_elsewhere_keeps_its_pipelines_settings(root, tmp_path):
    (root / "text_encoder").rename(tmp_path / "elsewhere")
    (root / "text_encoder").symlink_to(tmp_path / "elsewhere")
    assert max_pixels(root / "text_encoder") == MAX_PIXELS

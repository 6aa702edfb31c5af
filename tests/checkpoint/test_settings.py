"""Which preprocessor a checkpoint's files give."""

import json
import shutil

import pytest
import torch
import transformers

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.checkpoint import open_checkpoint
from tests.support.models import encode_and_check
from tests.support.refusals import assert_refused


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")


def pixel_range(folder):
    size = open_checkpoint(folder).preprocessor().image_processor.size
    return size.shortest_edge, size.longest_edge


def test_which_preprocessor_settings_win(folder, caplog):
    assert pixel_range(folder) == (3136, 12845056)
    assert caplog.text.count("using the defaults of qwen2_5_vl") == 1
    settings = {"size": {"shortest_edge": 1000, "longest_edge": 9000}, "max_pixels": 8000}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert pixel_range(folder) == (1000, 8000)
    combined = {"image_processor": {"min_pixels": 2000, "max_pixels": 7000}}
    (folder / "processor_config.json").write_text(json.dumps(combined))
    assert pixel_range(folder) == (2000, 7000)
    assert caplog.text.count("using the defaults") == 1


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ({"min_pixels": 2000, "max_pixels": 7000}, (2000, 7000)),
        ({"max_pixels": 7000, "min_pixels": None}, (3136, 7000)),
        ({"shortest_edge": 2000, "longest_edge": 7000, "max_pixels": 9}, (2000, 7000)),
    ],
)
def test_older_spellings_of_size(folder, size, wanted):
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    assert pixel_range(folder) == wanted


@pytest.mark.parametrize("size", [{"shortest_edge": 224}, {"height": 56, "width": 56}, 224])
def test_a_size_that_is_no_range_of_pixels_is_refused(folder, size):
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    assert_refused(folder, "neither size nor min_pixels and max_pixels give a range")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_by_a_windows_editor(folder, encoding):
    (folder / "preprocessor_config.json").write_text('{"max_pixels": 7000}\r\n', encoding)
    assert pixel_range(folder) == (3136, 7000)


@pytest.mark.parametrize("name", ["Qwen2VLImageProcessorFast", "Qwen2_5_VLImageProcessor"])
def test_other_names_of_qwens_processor(folder, name):
    settings = {"image_processor_type": name, "max_pixels": 7000}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert pixel_range(folder) == (3136, 7000)


def test_an_unknown_processor_with_qwen_in_its_name_is_refused(folder):
    settings = {"image_processor_type": "QwenTiledImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="QwenTiledImageProcessor, not Qwen2VLImageProcessor"):
        pixel_range(folder)


def test_qwen3_with_settings_for_images_only_gets_a_warning(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "qwen3")
    transformers.Qwen2VLImageProcessor(patch_size=16).save_pretrained(folder)
    pixel_range(folder)
    assert caplog.text.count("has settings for images only") == 1
    transformers.Qwen3VLVideoProcessor().save_pretrained(folder)
    pixel_range(folder)
    assert caplog.text.count("has settings for images only") == 1


def test_the_video_processor_that_the_settings_name_is_used(folder):
    size = {"shortest_edge": 784, "longest_edge": 48 * 784}
    theirs = transformers.Qwen3VLVideoProcessor(size=size, patch_size=14)
    theirs.save_pretrained(folder)
    video = torch.zeros(8, 200, 300, 3, dtype=torch.uint8)
    grid = theirs([video], do_sample_frames=False)["video_grid_thw"][0]
    assert open_checkpoint(folder).preprocessor().prepare_video(video).grid == tuple(grid)


def test_a_checkpoint_with_another_processor_takes_only_patches(folder):
    transformers.CLIPImageProcessor().save_pretrained(folder)
    with VisionEncoder.from_pretrained(folder, "cpu") as encoder:
        encode_and_check(encoder, [(1, 6, 10)])
        with pytest.raises(
            ValueError, match="image processor is CLIPImageProcessor, not Qwen2VLImageProcessor"
        ):
            encoder.encode_images([torch.zeros(56, 56, 3, dtype=torch.uint8)])


def test_one_checkpoints_settings_do_not_leak_into_the_next(folder):
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 2000, "max_pixels": 7000}')
    assert pixel_range(folder) == (2000, 7000)
    (folder / "preprocessor_config.json").write_text("{}")
    assert pixel_range(folder) == (3136, 1003520)


def test_a_preprocessor_for_other_patches_is_refused(folder):
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    assert_refused(folder, r"preprocessor_config\.json .*patch_size is 16, but the tower's is 14")


def test_which_video_settings_win(folder):
    for name, most in [("preprocessor", 7000), ("video_preprocessor", 8000), ("processor", 9000)]:
        settings = {"size": {"shortest_edge": 1000, "longest_edge": most}}
        content = {"video_processor": settings} if name == "processor" else settings
        (folder / f"{name}_config.json").write_text(json.dumps(content))
        assert open_checkpoint(folder).preprocessor().video_processor.size.longest_edge == most

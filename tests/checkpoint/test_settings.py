"""Which preprocessor a checkpoint's files give."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from mm_encoder_graphs import VisionEncoder, accelerate
from mm_encoder_graphs.checkpoint import open_checkpoint
from tests.support.models import encode_and_check
from tests.support.refusals import assert_refused
from tests.support.whole_checkpoints import picture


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


@pytest.mark.parametrize("name", ["Qwen2VLImageProcessor", "Qwen2VLImageProcessorFast"])
def test_qwen3_with_settings_for_images_only_sizes_videos_as_transformers_does(
    checkpoint, tmp_path, name
):
    folder = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "qwen3")
    size = {"shortest_edge": 1024, "longest_edge": 48 * 1024}
    settings = {"image_processor_type": name, "patch_size": 16, "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    video = torch.zeros(8, 200, 300, 3, dtype=torch.uint8)
    theirs = transformers.AutoVideoProcessor.from_pretrained(folder)
    grid = theirs([video], do_sample_frames=False)["video_grid_thw"][0]
    assert open_checkpoint(folder).preprocessor().prepare_videos([video])[0].grid == tuple(grid)


def test_the_video_processor_that_the_settings_name_is_used(folder):
    size = {"shortest_edge": 784, "longest_edge": 48 * 784}
    theirs = transformers.Qwen3VLVideoProcessor(size=size, patch_size=14)
    theirs.save_pretrained(folder)
    video = torch.zeros(8, 200, 300, 3, dtype=torch.uint8)
    grid = theirs([video], do_sample_frames=False)["video_grid_thw"][0]
    assert open_checkpoint(folder).preprocessor().prepare_videos([video])[0].grid == tuple(grid)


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


SPOILS = {
    "a link to nothing": lambda path: path.symlink_to(path.with_name("gone")),
    "not valid JSON": lambda path: path.write_text("{"),
    "not usable": lambda path: path.write_text('{"patch_size": 3}'),
}


@pytest.mark.parametrize("fault", SPOILS)
def test_defaults_do_not_stand_in_for_a_spoiled_file(folder, fault):
    SPOILS[fault](folder / "preprocessor_config.json")
    message = rf"preprocessor_config\.json .*is {fault}"
    assert_refused(folder, message)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with accelerate(model) as encoder, pytest.raises(ValueError, match=message):
        encoder.encode_images([picture(0)])


def test_a_file_that_may_not_be_read_is_named(folder, monkeypatch):
    (folder / "preprocessor_config.json").write_text("{}")
    stock_open = Path.open

    def refuse(path, *arguments, **options):  # permissions would not stop root
        if path.name == "preprocessor_config.json":
            raise PermissionError(13, "Permission denied")
        return stock_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse)
    assert_refused(folder, r"preprocessor_config\.json cannot be read \(Permission denied")


def test_accelerate_takes_no_defaults_for_a_checkpoint_that_it_cannot_find(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    folder.rename(folder.with_name("moved"))
    for holder, cause in ((model, "is not a folder"), (model.model.visual, "which checkpoint")):
        with accelerate(holder) as encoder, pytest.raises(ValueError, match=cause):
            encoder.encode_images([picture(0)])


def test_beside_an_image_processor_videos_get_the_checkpoints_settings(folder):
    (folder / "video_preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    with accelerate(model, processor=transformers.Qwen2VLImageProcessor()) as encoder:
        assert list(encoder.preprocessor.video_processor.image_mean) == [0.1, 0.2, 0.3]


def test_which_video_settings_win(folder):
    for name, most in [("preprocessor", 7000), ("video_preprocessor", 8000), ("processor", 9000)]:
        settings = {"size": {"shortest_edge": 1000, "longest_edge": most}}
        content = {"video_processor": settings} if name == "processor" else settings
        (folder / f"{name}_config.json").write_text(json.dumps(content))
        assert open_checkpoint(folder).preprocessor().video_processor.size.longest_edge == most

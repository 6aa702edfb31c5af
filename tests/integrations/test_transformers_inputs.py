"""A model given our results answers as it does given the pictures."""

import copy
import pickle
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from mm_encoder_graphs import VisionEncoder, load_output, transformers_inputs
from mm_encoder_graphs.cli import main
from mm_encoder_graphs.integrations import results
from mm_encoder_graphs.output import EncoderOutput, Origin, save_output
from tests.support.accelerated import with_exhaustive
from tests.support.models import FAMILIES, MODEL_TYPES, tiny_model
from tests.support.whole_checkpoints import IMAGE, VIDEO, clip, picture

IS_TOO_OLD = transformers.__version__.startswith("5.17.")
needs_transformers = pytest.mark.skipif(IS_TOO_OLD, reason="its models take no embeddings")

IMAGES = [picture(0), picture(1, 128, 64), picture(2, 64, 64)]
VIDEOS, RATES = [clip(3, 5), clip(4, 8)], [0.7, 3]
TEXT = [f"See {IMAGE} and {VIDEO}, then {IMAGE}?", "Nothing to see", f"{VIDEO}{IMAGE}Why?"]


@pytest.fixture(scope="module")
def encoded(whole_checkpoint):
    """encoded(model_type) is its checkpoint, and results for IMAGES and VIDEOS."""

    @cache
    def encode(model_type):
        checkpoint = whole_checkpoint(model_type)
        with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
            videos = encoder.encode_videos(VIDEOS, frame_rate=RATES)
            return checkpoint, encoder.encode_images(IMAGES), videos

    return encode


def from_pictures(checkpoint, text=TEXT, **options):
    metadata = [
        VideoMetadata(len(video), rate, frames_indices=list(range(len(video))))
        for video, rate in zip(VIDEOS, RATES, strict=True)
    ]
    return checkpoint.processor(
        text=text,
        images=IMAGES,
        videos=VIDEOS,
        video_metadata=metadata,
        do_sample_frames=False,
        padding=True,
        return_tensors="pt",
        **options,
    )


def tensors_of(inputs):
    return torch.utils._pytree.tree_leaves(
        {**inputs, "mm_encoder_outputs": dict(inputs["mm_encoder_outputs"])}
    )


@torch.no_grad()
def assert_same_logits(model, ours, theirs):
    for name in theirs.keys() - {"pixel_values", "pixel_values_videos"}:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
    torch.testing.assert_close(model(**ours).logits, model(**theirs).logits, rtol=0, atol=5e-5)


@needs_transformers
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_batch_of_fresh_results_gives_the_pictures_logits(encoded, model_type):
    checkpoint, images, videos = encoded(model_type)
    ours = transformers_inputs(checkpoint.processor, TEXT, images, videos, model=checkpoint.model)
    assert not [name for name in ours if "pixel" in name]
    assert_same_logits(checkpoint.model, ours, from_pictures(checkpoint))


@needs_transformers
@pytest.mark.parametrize("model_type", FAMILIES)
def test_stored_results_generate_the_pictures_tokens_again_and_again(encoded, model_type, tmp_path):
    checkpoint, images, videos = encoded(model_type)
    paths = [tmp_path / str(index) for index in range(5)]
    for path, item in zip(paths, images.split() + videos.split(), strict=True):
        save_output(path, item)
    ours = transformers_inputs(
        checkpoint.processor,
        TEXT,
        images=[[load_output(paths[0]), paths[1]], [], [str(paths[2])]],
        videos=paths[3:],
        text_kwargs={"padding_side": "left"},
    )
    for beams in (2, 1):
        options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams}
        wanted = from_pictures(checkpoint, padding_side="left")
        generate = checkpoint.model.generate
        assert torch.equal(generate(**ours, **options), generate(**wanted, **options))


@needs_transformers
@pytest.mark.parametrize("model_type", with_exhaustive(FAMILIES, "qwen2_5_vl", "qwen3_vl"))
def test_a_video_from_the_encode_command_keeps_its_times(whole_checkpoint, model_type, tmp_path):
    av = pytest.importorskip("av")
    from tests.support.media_files import write_video

    checkpoint, path = whole_checkpoint(model_type), tmp_path / "a.mp4"
    write_video(path, clip(0, 47), rate=10)
    options = ["--out", str(tmp_path / "out"), "--fps", "1.3"]
    assert main(["encode", str(checkpoint.folder), str(path), *options]) == 0
    with av.open(str(path)) as file:
        frames = torch.stack([torch.tensor(f.to_ndarray(format="rgb24")) for f in file.decode()])
    theirs = checkpoint.processor(
        text=[VIDEO + "Why?"],
        videos=[frames],
        video_metadata=[VideoMetadata(47, 10)],
        do_sample_frames=True,
        fps=1.3,
        return_tensors="pt",
    )
    stored = load_output(tmp_path / "out" / "a.mp4.safetensors")
    # The timestamps are unevenly spaced, so the duration cannot be inferred from them.
    assert len(stored.timestamps.diff().round(decimals=3).unique()) > 1
    ours = transformers_inputs(checkpoint.processor, VIDEO + "Why?", videos=[stored])
    assert_same_logits(checkpoint.model, ours, theirs)


@needs_transformers
def test_a_video_stored_without_its_duration_is_timed_by_its_frames(encoded, tmp_path, caplog):
    results._warn_of_estimated_rate.cache_clear()
    checkpoint, images, videos = encoded("qwen2_5_vl")
    for index, video in enumerate(videos.split()):
        origin = Origin("video", video.timestamps)
        bare = EncoderOutput(video.embeddings, (), video.grid_thw, origins=(origin,))
        save_output(tmp_path / str(index), bare)
    ours = transformers_inputs(checkpoint.processor, TEXT, images, sorted(tmp_path.iterdir()))
    assert caplog.text.count("no video_duration") == 1
    assert_same_logits(checkpoint.model, ours, from_pictures(checkpoint))


@needs_transformers
def test_training_on_results_gives_the_pictures_gradients(encoded):
    checkpoint, images, videos = encoded("qwen3_vl")
    model, gradients = checkpoint.model, []
    ours = transformers_inputs(checkpoint.processor, TEXT, images, videos)
    for inputs in (ours, from_pictures(checkpoint)):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        gradients.append(torch.autograd.grad(loss, list(model.model.language_model.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-5)


@needs_transformers
def test_results_of_several_dtypes_are_joined_and_moved(encoded):
    checkpoint, images, videos = encoded("qwen3_vl")
    halves = [tensor.bfloat16() for tensor in (videos.embeddings, *videos.deepstack)]
    videos = replace(videos, embeddings=halves[0], deepstack=tuple(halves[1:]))
    ours = transformers_inputs(checkpoint.processor, TEXT, images, videos)
    widened = videos.to(torch.float32)
    in_fp32 = transformers_inputs(checkpoint.processor, TEXT, images, widened)
    assert torch.equal(checkpoint.model(**ours).logits, checkpoint.model(**in_fp32).logits)
    for moved in ({name: value.to("meta") for name, value in ours.items()}, ours.to("meta")):
        assert [tensor.is_meta for tensor in tensors_of(moved)] == [True] * (5 + 3 * 5)


@needs_transformers
def test_a_loader_can_send_and_pin_a_batch(encoded, monkeypatch):
    checkpoint, images, _ = encoded("qwen3_vl")
    batch = dict(transformers_inputs(checkpoint.processor, IMAGE, images.split()[0]))
    sent = pickle.loads(pickle.dumps(batch))
    for tensor in tensors_of(sent):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    pinned = torch.utils.data._utils.pin_memory.pin_memory(sent)
    torch.testing.assert_close(tensors_of(pinned), [tensor + 1 for tensor in tensors_of(batch)])


@needs_transformers
@pytest.mark.parametrize("how", ["tower on disk", "embeddings on disk", "no tower", "wrapped"])
def test_the_model_is_checked_wherever_its_parts_are(encoded, how, tmp_path):
    checkpoint, images, videos = encoded("qwen3_vl")
    places = dict.fromkeys(("model.visual", "model.language_model", "lm_head"), "cpu")
    if how.endswith("on disk"):
        places["model.visual" if "tower" in how else "model.language_model"] = "disk"
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint.folder, device_map=places, offload_folder=tmp_path
    )
    if how == "no tower":
        del model.model.visual
    holder = torch.nn.ModuleDict({"module": model}) if how == "wrapped" else model
    ours = transformers_inputs(checkpoint.processor, TEXT, images, videos, model=holder)
    with torch.no_grad():
        wanted = checkpoint.model(**from_pictures(checkpoint)).logits
        torch.testing.assert_close(model(**ours).logits, wanted, rtol=0, atol=5e-5)


@needs_transformers
def test_adapters_are_refused_in_the_tower_alone(encoded):
    checkpoint, images, videos = encoded("qwen2_vl")

    def inputs_with_lora_on(layer):
        config = peft.LoraConfig(target_modules=[layer])
        model = peft.get_peft_model(copy.deepcopy(checkpoint.model), config)
        return model, transformers_inputs(checkpoint.processor, TEXT, images, videos, model=model)

    assert_same_logits(*inputs_with_lora_on("q_proj"), from_pictures(checkpoint))
    with pytest.raises(ValueError, match="tower has adapters"):
        inputs_with_lora_on("qkv")


@needs_transformers
def test_text_alone_is_tokenized(whole_checkpoint):
    checkpoint = whole_checkpoint("qwen2_vl")
    theirs = checkpoint.processor(text=["Hello"], return_tensors="pt")
    assert_same_logits(checkpoint.model, transformers_inputs(checkpoint.processor, "Hello"), theirs)


@needs_transformers
def test_what_does_not_fit_is_refused_with_the_cause(encoded, whole_checkpoint):
    checkpoint, images, videos = encoded("qwen3_vl")
    image, video = images.split()[0], videos.split()[0]
    _, qwen2, _ = encoded("qwen2_vl")
    qwen2, qwen25 = qwen2.split()[0], whole_checkpoint("qwen2_5_vl")
    unnamed = EncoderOutput(image.embeddings, image.deepstack[:1], image.grid_thw)
    untimed = replace(video, origins=())
    cases = {
        r"2 image placeholders \(<\|image_pad\|>\), but 1": {"text": IMAGE * 2},
        "0 image placeholders": {"text": "Hello"},
        "1 video placeholders .* but 0": {"text": IMAGE + VIDEO},
        "apply_chat_template": {"text": [{"role": "user"}]},
        "a list of strings": {"text": {"role": "user"}},
        "prompt 0 has 1 image": {"text": [IMAGE, IMAGE], "images": [[image, image], []]},
        "fps, paddng: not an option": {"paddng": True, "fps": 2},
        "must be 'pt'": {"return_tensors": "np"},
        "result or a path, not set": {"images": {image}},
        "not a Linear": {"model": torch.nn.Linear(2, 2)},
        "kept 3 of the 15 image tokens": {"truncation": True, "max_length": 4},
        "item 0 is a video": {"images": video},
        "item 0 is an image": {"videos": image},
        "result or a path, not Image": {"images": [picture(0)]},
        "result or a path, not Tensor": {"images": image.embeddings},
        "video 0 has no timestamps.*frame_rate=": {"text": IMAGE + VIDEO, "videos": untimed},
        "different models: qwen2_vl; qwen3_vl": {"images": [image, qwen2]},
        "different models: width": {"images": [image, unnamed]},
        "qwen2_vl's, which a Qwen3VLProcessor": {"images": qwen2},
        "not a Qwen2Tokenizer": {"processor": checkpoint.processor.tokenizer},
        "merge_size makes 60": {
            "images": replace(image, grid_thw=image.grid_thw * torch.tensor([1, 2, 2]))
        },
        "qwen2_vl's, but the model is qwen2_5_vl": {"images": qwen2, "model": qwen25.model},
        "1 deepstack levels, but the model needs .* 2": {
            "images": unnamed,
            "model": checkpoint.model,
        },
        "width 64 .* needs width 32": {"model": tiny_model("qwen3_vl", out_hidden_size=32)},
        "does not fit a model": {"processor": qwen25.processor, "model": checkpoint.model},
    }
    for message, changed in cases.items():
        with pytest.raises(ValueError, match=message):
            transformers_inputs(
                **{"processor": checkpoint.processor, "text": IMAGE, "images": image} | changed
            )


@needs_transformers
def test_only_qwen2_vl_does_without_a_frame_rate(encoded):
    checkpoint, images, videos = encoded("qwen2_vl")
    ours = transformers_inputs(checkpoint.processor, TEXT, images, replace(videos, origins=()))
    assert_same_logits(checkpoint.model, ours, from_pictures(checkpoint))
    checkpoint, images, videos = encoded("qwen2_5_vl")
    with pytest.raises(ValueError, match="frame_rate="):
        transformers_inputs(checkpoint.processor, TEXT, images, replace(videos, origins=()))


def test_an_old_transformers_is_refused_with_the_version_that_is_needed(monkeypatch):
    if not IS_TOO_OLD:
        monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(RuntimeError, match=r"needs transformers 5\.18 or later.* is 5\.17"):
        transformers_inputs(None, "Hello")


@needs_transformers
def test_inputs_take_the_models_device_and_dtype(encoded):
    checkpoint, images, videos = encoded("qwen3_vl")
    model = copy.deepcopy(checkpoint.model).bfloat16()
    # As with offloaded embeddings, whose hook names the device that they run on.
    model.get_input_embeddings().to("meta")._hf_hook = SimpleNamespace(execution_device="meta")
    ours = transformers_inputs(checkpoint.processor, TEXT, images, videos, model=model)
    assert {tensor.device.type for tensor in tensors_of(ours)} == {"meta"}
    assert {t.dtype for t in tensors_of(ours) if t.is_floating_point()} == {torch.bfloat16}


@needs_transformers
def test_a_narrow_result_does_not_round_a_later_wide_one(encoded):
    checkpoint, images, _ = encoded("qwen2_vl")
    first, second, _ = images.split()
    ours = transformers_inputs(checkpoint.processor, IMAGE * 2, [first.to(torch.bfloat16), second])
    given = ours["mm_encoder_outputs"]["image"].pooler_output
    torch.testing.assert_close(given[1], second.embeddings, rtol=0, atol=0)


@needs_transformers
def test_images_and_videos_must_come_from_one_model(encoded):
    checkpoint, images, videos = encoded("qwen3_vl")
    others = replace(videos, model_type="qwen3_vl_moe")  # the same processor and the same shape
    with pytest.raises(ValueError, match="different models: qwen3_vl; qwen3_vl_moe"):
        transformers_inputs(checkpoint.processor, TEXT, images, others)


@needs_transformers
def test_truncation_within_a_video_is_refused(encoded):
    checkpoint, _, videos = encoded("qwen2_vl")
    video = videos.split()[0]
    with pytest.raises(ValueError, match=f"kept 3 of the {len(video.embeddings)} video tokens"):
        transformers_inputs(
            checkpoint.processor, VIDEO, videos=video, truncation=True, max_length=4
        )


@needs_transformers
def test_the_callers_padding_replaces_the_default(whole_checkpoint):
    processor = whole_checkpoint("qwen2_vl").processor
    options = {"padding": "max_length", "max_length": 20}
    ours = transformers_inputs(processor, "Hello", **options)
    theirs = processor(text=["Hello"], return_tensors="pt", **options)
    assert ours["input_ids"].shape == (1, 20)
    for name in ("input_ids", "attention_mask"):
        assert torch.equal(ours[name], theirs[name])

"""`vllm.LLM` with our tower, for the model types that reuse a family's tower."""

import json

import pytest
from safetensors.torch import load_file, save_file

from mm_encoder_graphs import VisionEncoder, vllm_image_embeds, vllm_video_embeds
from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support.other_models import CASES, OtherCheckpoint
from tests.support.vllm_engine import engine
from tests.support.whole_checkpoints import NORMALISATION, Request, clip, picture

pytestmark = pytest.mark.exhaustive
SERVED = [
    name for name, record in MODEL_TYPES.items() if "vllm" in record.served_by and name in CASES
]
IMAGES, VIDEO = Request([picture(0), picture(1, 128, 64)]), Request(video=clip(2), fps=1)


def lay_out_cosmos_for_vllm(folder):
    """vLLM has its own name for the class, and looks for weights only in these two folders."""
    weights, shard_of = load_file(folder / "model.safetensors"), {}
    for key in weights:
        is_language = key.startswith(("layers.", "embed_tokens.", "norm.", "lm_head."))
        shard_of[key] = f"{'transformer' if is_language else 'vision_encoder'}/model.safetensors"
    for shard in set(shard_of.values()):
        (folder / shard).parent.mkdir()
        save_file({key: x for key, x in weights.items() if shard_of[key] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["Cosmos3ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module", params=SERVED)
def checkpoint(request, tmp_path_factory):
    # vLLM normalises videos as it does images.
    made = OtherCheckpoint(tmp_path_factory.mktemp(request.param), request.param, NORMALISATION)
    if request.param == "cosmos3_omni":
        lay_out_cosmos_for_vllm(made.folder)
    return made


@pytest.fixture(scope="module")
def llm(checkpoint, profile):
    with engine(checkpoint, profile, enable_mm_embeds=True) as started:
        yield started


def test_images_and_videos_replay_and_give_transformers_answers(llm, checkpoint):
    assert checkpoint.answer(IMAGES).tokens != checkpoint.answer(Request([picture(3)])).tokens
    for request in (IMAGES, VIDEO):
        before = llm.stats()
        llm.answers(request)[0].assert_equals(checkpoint.answer(request))
        assert llm.stats()["replays"] > before["replays"]
    assert llm.logged("WARNING") == []


def test_precomputed_embeddings_skip_the_tower(llm, checkpoint):
    with VisionEncoder.from_pretrained(checkpoint.folder, "cpu") as encoder:
        images = vllm_image_embeds(encoder.encode_images(IMAGES.images))
        video = vllm_video_embeds(encoder.encode_videos([VIDEO.video], frame_rate=VIDEO.fps))
    before = llm.stats()
    for request, media in ((IMAGES, {"image": images}), (VIDEO, {"video": video})):
        (answer,) = llm.generate([{"prompt": request.text, "multi_modal_data": media}])
        answer.assert_equals(checkpoint.answer(request))
    assert llm.stats() == before

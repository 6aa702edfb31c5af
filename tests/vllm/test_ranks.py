"""`--tensor-parallel-size 2` and nothing else, under which vLLM splits its own tower."""

import pytest
from vllm.lora.request import LoRARequest

from tests.support.accelerated import with_exhaustive
from tests.support.models import FAMILIES
from tests.support.vllm_engine import engine, save_lora
from tests.support.whole_checkpoints import Request, clip, picture

PAIR, ONE = Request([picture(7), picture(8, 128, 64)]), Request([picture(0)])
VIDEO = Request(video=clip(1))


def stock_answers(checkpoint, *requests, **options):
    with engine(checkpoint, "0", **options) as stock:
        assert not any(stock.replays())
        return stock.answers(*requests)


@pytest.mark.parametrize("model_type", with_exhaustive([*FAMILIES, "qwen3_5_moe"], "qwen3_vl"))
def test_the_ranks_share_the_pictures_out_and_both_reload(served, profile, model_type):
    old, new = served(model_type), served(model_type, tower_seed=1)
    pair, one, video = stock_answers(old, PAIR, ONE, VIDEO)
    assert new.answer(PAIR).tokens != pair.tokens
    with engine(old, profile, tensor_parallel_size=2) as llm:
        llm.answers(PAIR)[0].assert_equals(pair)
        assert llm.replays() == [1, 1]
        llm.answers(ONE)[0].assert_equals(one)  # one rank has nothing to encode
        llm.answers(VIDEO)[0].assert_equals(video)
        assert sum(llm.replays()) == 4

        llm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(new.folder)})
        llm.answers(PAIR)[0].assert_equals(new.answer(PAIR))
        assert sum(llm.replays()) == 6


@pytest.mark.exhaustive
def test_pruning_and_lora_give_the_answers_of_two_stock_ranks(served, profile, tmp_path):
    options = {"tensor_parallel_size": 2, "video_pruning_rate": 0.3, "enable_lora": True}
    lora, answers = LoRARequest("a", 1, str(save_lora(tmp_path))), []
    for switch in ("0", profile):
        with engine(served("qwen3_vl"), switch, **options) as llm:
            answers.append(llm.answers(PAIR, VIDEO, lora_request=lora))
            replays = llm.replays()
    assert all(replays)
    assert answers[0][0].tokens != served("qwen3_vl").answer(PAIR).tokens
    for stock, ours in zip(*answers, strict=True):
        ours.assert_equals(stock)


@pytest.mark.exhaustive
def test_a_trainers_update_after_a_start_on_dummy_weights(served, profile):
    checkpoint, direct = served("qwen2_5_vl"), {"VLLM_RELOAD_MODE": "direct"}
    with engine(checkpoint, profile, direct, tensor_parallel_size=2, load_format="dummy") as llm:
        assert llm.answers(PAIR)[0].tokens != checkpoint.answer(PAIR).tokens
        llm.llm.collective_rpc("load_by_plan", args=(str(checkpoint.folder),))
        llm.answers(PAIR)[0].assert_equals(checkpoint.answer(PAIR))
        assert llm.replays() == [2, 2]


@pytest.mark.exhaustive
def test_a_tower_that_is_quantised_on_one_rank_stays_on_both(served, profile, capfd):
    checkpoint, environment = served("qwen3_vl"), {"MM_ENCODER_GRAPHS_TEST_QUANTISED_RANK": "1"}
    with engine(checkpoint, profile, environment, tensor_parallel_size=2) as llm:
        llm.answers(PAIR)[0].assert_equals(checkpoint.answer(PAIR))
        assert llm.replays() == [None, None]
    assert "".join(capfd.readouterr()).count("tower: on rank 1, the tower is quantised") == 1

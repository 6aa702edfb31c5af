import pytest
import torch

from mm_encoder_graphs.batch.ranks import Rank


@pytest.mark.parametrize(("rank", "size"), [("2", "2"), ("-1", "2"), ("0", "0"), ("x", "2")])
def test_an_impossible_rank_is_refused(monkeypatch, rank, size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", size)
    with pytest.raises(ValueError, match=f"RANK={rank}, WORLD_SIZE={size}"):
        Rank.from_environment()


@pytest.mark.parametrize(
    ("asked", "gpus", "wanted"),
    [(None, 4, "cuda:3"), ("cuda", 4, "cuda:3"), (None, 1, "cuda:0"), ("cpu", 4, "cpu")],
)
def test_each_rank_takes_its_own_gpu(monkeypatch, asked, gpus, wanted):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", (made_current := []).append)
    assert Rank(7, 8, 3).device(asked) == wanted
    assert made_current == ([] if wanted == "cpu" else [wanted])

from itertools import count

import pytest
import torch

from mm_encoder_graphs.engine.recorders import CudaRecorder
from mm_encoder_graphs.engine.tape import CaptureError, TapeRecorder
from tests.support.models import random_pixels, stock_tower


@pytest.fixture
def recorder(target):
    recorder = TapeRecorder() if target[1] == "tape" else CudaRecorder(torch.device(target[0]))
    yield recorder
    recorder.release()


def test_a_replay_sees_new_data_but_no_new_python(recorder, device):
    x, out = torch.zeros(4, device=device), torch.zeros(2, device=device)
    state = {"x": x, "scale": 2, "runs": 0}

    def run():
        state["runs"] += 1
        scaled = (state["x"] * state["scale"]).view(2, 2)
        scaled[1].add_(1)
        torch.sum(scaled.T, 0, out=out)

    replay = recorder.record(run)
    state.update(x=torch.ones(4, device=device), scale=100, runs=0)
    x.copy_(torch.arange(4))
    replay()
    assert out.tolist() == [2, 12]
    assert state["runs"] == 0


def test_a_replay_keeps_the_memory_not_the_variable(recorder, device):
    weight, out = torch.ones(2, device=device), torch.zeros(2, device=device)
    captured = weight.detach()
    replay = recorder.record(lambda: out.copy_(weight))
    weight.data = torch.full((2,), 5.0, device=device)
    captured.fill_(3)
    replay()
    assert out.tolist() == [3, 3]


def test_a_cuda_recorder_has_its_stream_to_itself(monkeypatch):
    turns, device = count(), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _, priority=0: (priority, next(turns) % 32))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    first = CudaRecorder(device)
    applications = {torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(63)}
    recorders = [first, *(CudaRecorder(device) for _ in range(31))]
    assert len({recorder._stream for recorder in recorders} - applications) == 32
    with pytest.raises(RuntimeError, match="close an encoder"):
        CudaRecorder(device)
    first.release()
    assert CudaRecorder(device)._stream == first._stream


def test_the_tape_shows_unwritten_memory_as_nan():
    out = torch.zeros(3)
    TapeRecorder().record(lambda: out.copy_(torch.empty(3)))()
    assert out.isnan().all()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "hazard",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: torch.equal(x, x),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x),
        lambda x: torch.arange(x[1]),
        lambda x: x + torch.tensor([1, 2, 3]),
    ],
)
def test_the_tape_refuses_what_cuda_would(hazard, inference):
    x = torch.arange(3)
    with torch.inference_mode(inference), pytest.raises(CaptureError):
        TapeRecorder().record(lambda: hazard(x))


def test_the_tape_refuses_transformers_own_tower():
    tower, pixels = stock_tower("qwen2_vl"), random_pixels("qwen2_vl", [(1, 2, 2)])
    grid = torch.tensor([(1, 2, 2)])
    with pytest.raises(CaptureError):
        TapeRecorder().record(lambda: tower(pixels, grid))

import json
import runpy
from pathlib import Path

import pytest

from mm_encoder_graphs.engine import engine


@pytest.fixture
def soak(checkpoint, target, tmp_path):
    main = runpy.run_path(Path(__file__).parents[1] / "scripts" / "soak.py")["main"]
    profile, report = tmp_path / "profile.toml", tmp_path / "soak.json"
    profile.write_text(f"token_budgets = [8, 32, 96]\nrecorder = '{target[1]}'")

    def run(calls):
        options = f"--calls {calls} --sample-every 3 --max-side 8 --device {target[0]}".split()
        files = ["--config", str(profile), "--json", str(report)]
        status = main([str(checkpoint("qwen2_5_vl")), *options, *files])
        return status, json.loads(report.read_text())

    return run


def test_a_short_soak(soak):
    status, report = soak(300)
    assert (status, report["failures"]) == (0, [])
    assert len(report["calls"]) == 6
    assert report["compared"] > 50
    assert report["stats"]["replays"] > 200
    assert len(report["memory"]) == 11


def test_the_soak_detects_tokens_that_are_out_of_place(soak, monkeypatch):
    output = engine.EncoderOutput
    monkeypatch.setattr(
        engine, "EncoderOutput", lambda x, *rest, **named: output(x.roll(1, 0), *rest, **named)
    )
    status, report = soak(20)
    assert status == 1
    assert "Comparison" in report["failures"][0]

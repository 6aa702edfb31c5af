"""MM_ENCODER_GRAPHS names the profile of every entry point that is given none."""

import json

import pytest

from mm_encoder_graphs import CaptureConfig, VisionEncoder, accelerate, cli
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def profile(tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text('token_budgets = [24, 40]\nrecorder = "tape"')
    monkeypatch.setenv("MM_ENCODER_GRAPHS", str(tmp_path / "mine.toml"))


def test_the_library_and_the_commands_agree(model, tmp_path, capsys):
    with VisionEncoder.from_pretrained(model, "cpu") as encoder:
        assert encoder.budgets == [24, 40]
    with accelerate(tiny_model("qwen2_vl")) as encoder:
        assert encoder.budgets == [24, 40]
    assert cli.main(["check", str(model), "--device=cpu", "--json", str(tmp_path / "a")]) == 0
    graphs = json.loads((tmp_path / "a").read_text())["graphs"]
    assert [graph["budgets"] for graph in graphs] == [[24], [40]]
    plans = []
    for arguments in ([], ["--config", str(tmp_path / "mine.toml")], ["--config=latency"]):
        capsys.readouterr()
        assert cli.main(["plan", str(model), *arguments]) == 0
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[1] != plans[2]


@pytest.mark.parametrize("value", ["", "0", "1"])
def test_the_servers_switch_names_no_profile(monkeypatch, value):
    monkeypatch.setenv("MM_ENCODER_GRAPHS", value)
    assert CaptureConfig.from_environment() == CaptureConfig()


def test_a_wrong_value_is_named_unless_settings_are_given(model, monkeypatch):
    monkeypatch.setenv("MM_ENCODER_GRAPHS", "yes")
    with pytest.raises(ValueError, match="MM_ENCODER_GRAPHS must be 0, 1 or a capture profile"):
        VisionEncoder.from_pretrained(model, "cpu")
    with VisionEncoder.from_pretrained(model, "cpu", capture=CaptureConfig()) as encoder:
        assert encoder.budgets == []

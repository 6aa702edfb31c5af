import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from mm_encoder_graphs.bench import host, kernel_sweep, side_by_side
from mm_encoder_graphs.bench.contenders import ContenderFactory
from mm_encoder_graphs.cli import bench as command
from mm_encoder_graphs.cli import main
from tests.support.bench import shrink


@pytest.fixture
def bench(checkpoint, monkeypatch, tmp_path):
    shrink(monkeypatch)
    monkeypatch.chdir(tmp_path)
    model = str(checkpoint("qwen2_vl"))
    return lambda options: main(["bench", model, "--device", "cpu", *options.split()])


def read(name):
    return json.loads(Path(name).read_text())


def test_a_run_gives_a_table_json_and_a_plot(bench, capsys):
    pytest.importorskip("matplotlib")
    assert bench("--workloads batch,video --seconds 0 --json new/run.json --plot run.png") == 0
    results, printed = read("new/run.json"), capsys.readouterr().out
    assert results["complete"]
    assert results["versions"]["torch"] in torch.__version__
    assert results["hardware"]["threads"] == torch.get_num_threads()
    assert "commit" in results
    assert list(results["workloads"]) == ["batch", "video"]
    for text in ("p99 ms", "transformers-matmul", "the convolution", "video: speed over"):
        assert text in printed
    with Image.open("run.png") as picture:
        assert picture.format == "PNG"
    assert [path.name for path in Path("new").iterdir()] == ["run.json"]


@pytest.mark.parametrize(("slowdown", "status"), [(1e6, 0), (1e-6, 1)])
def test_compare_fails_on_a_regression(bench, capsys, slowdown, status):
    assert bench("--workloads batch,video --seconds 0 --json old.json") == 0
    earlier = read("old.json")
    earlier["workloads"]["batch"]["contenders"]["ours"]["ms"] *= slowdown
    Path("old.json").write_text(json.dumps(earlier))
    options = "--contenders ours,transformers --seconds 0 --compare old.json --json new.json"
    assert bench(f"--workloads batch {options}") == status
    assert [row["met"] for row in read("new.json")["comparison"]] == [status == 0] * 2
    assert bench(f"--workloads stream {options}") == 2
    assert "no ratio" in capsys.readouterr().err


def test_a_failed_contender_is_exit_1(bench, monkeypatch):
    monkeypatch.setattr(ContenderFactory, "build", lambda self, name: 1 / 0)
    assert bench("--workloads batch --seconds 0 --json run.json") == 1
    assert not read("run.json")["complete"]


def test_host_figures_stand_beside_their_targets(bench, monkeypatch, capsys):
    monkeypatch.setattr(host, "PICTURE_SIZE", (100, 160))
    monkeypatch.setattr(host, "LONG_CALLS", (100,))
    assert bench("--host --seconds 0 --json host.json") == 0
    results, printed = read("host.json"), capsys.readouterr().out
    figures = results["host"]
    assert figures["pil_speedup"] == figures["pil_processor_ms"] / figures["pil_prepare_ms"]
    targets = {row["name"]: (row["value"], row["bound"]) for row in results["targets"]}
    assert len(targets) == 9
    assert all(name in printed for name in targets)
    assert targets["graphs"] == (64, 64)
    assert targets["mean padding, %"] == pytest.approx((4.5, 5), abs=0.05)
    assert targets["prepare_images over the processor, array"] == (figures["array_speedup"], 5)
    assert targets["check, plan and layout, new grid, us"] == (figures["new_grid_us"], 500)


def test_all_contenders_are_those_that_can_run_here(bench, monkeypatch, capsys):
    built = []
    monkeypatch.setattr(ContenderFactory, "build", lambda self, name: built.append(name) or 1 / 0)
    bench("--workloads batch --contenders all")
    assert built[-2:] == ["graph", "graph-compiled"]
    assert "leaving out graph-fa3 and graph-fa3-compiled: Flash" in capsys.readouterr().err


def test_profile(bench, capsys):
    assert bench("--profile --workloads batch") == 0
    assert "aten::addmm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workloads image-65", "unknown workload 'image-65'"),
        ("--contenders ours,", "unknown contender ''"),
        ("--seconds nan", "--seconds must be zero or more"),
        ("--seconds -1", "--seconds must be zero or more"),
        ("--seconds inf", "--seconds must be zero or more, up to the limit of 86,400"),
        ("--host --seconds 1e308", "--seconds must be zero or more, up to the limit of 86,400"),
        ("--host --plot a.png", "--plot has no meaning with --host"),
        ("--kernels --workloads all", "--workloads has no meaning with --kernels"),
        ("--json a.json --compare ./a.json", "must name different files"),
        ("--compare absent.json", "absent.json"),
        ("--json .", "not a regular file"),
        ("--json file/a.json", "cannot write file/a.json"),
        ("--plot a.txt", "--plot"),
        ("--dtype int8", "dtype must be"),
        ("--kernels", "--kernels cannot run: no Triton"),
        ("--contenders ours,graph-fa3", "graph-fa3 cannot run: FlashAttention-3 needs a Hopper"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(
    bench, monkeypatch, capsys, options, message
):
    monkeypatch.setattr(ContenderFactory, "__init__", lambda *given: pytest.fail("the run began"))
    monkeypatch.setattr(kernel_sweep, "why_unusable", lambda *given: "no Triton")
    Path("file").touch()
    capsys.readouterr()
    assert bench(options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_plot_without_matplotlib_names_the_extra(bench, monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert bench("--plot a.png") == 2
    assert "pip install matplotlib, or the plot extra" in capsys.readouterr().err


def test_help_lists_the_contenders_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mm_encoder_graphs", "bench", "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "graph-compiled" in "".join(done.stdout.split())
    assert "torch" not in done.stderr.split()


def test_the_profile_dtype_and_seconds_reach_the_measurement(bench, monkeypatch):
    seconds, interleave = [], side_by_side.interleave

    def recording(passes, device, given, *rest, **options):
        seconds.append(given)
        return interleave(passes, device, 0, *rest, **options)

    monkeypatch.setattr(side_by_side, "interleave", recording)
    Path("small.toml").write_text("token_budgets = [12]")
    options = "--config small.toml --dtype bf16 --seconds 0 --json run.json"
    assert bench(f"--workloads batch --contenders ours {options}") == 0
    results = read("run.json")
    assert (results["config"]["token_budgets"], results["dtype"]) == ([12], "bfloat16")
    assert set(seconds) == {0}

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from PIL import Image

from mm_encoder_graphs.bench import host, kernel_sweep, speed
from mm_encoder_graphs.bench.implementations import LoadedModel
from mm_encoder_graphs.cli import bench as command
from mm_encoder_graphs.cli import main
from tests.support.bench import STORED_RUN, measure_here, shrink, stored_run


@pytest.fixture
def bench(checkpoint, monkeypatch, tmp_path):
    shrink(monkeypatch)
    measure_here(monkeypatch)
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(checkpoint("qwen2_vl"))
    return lambda options: main(["bench", "model", "--device", "cpu", *options.split()])


def read(name):
    return json.loads(Path(name).read_text())


def test_a_run_in_a_spawned_child_gives_a_table_json_and_a_plot(
    checkpoint, monkeypatch, tmp_path, capfd
):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    options = "--device cpu --workloads image-64 --seconds 0 --json new/run.json --plot run.png"
    assert main(["bench", str(checkpoint("qwen2_vl")), *options.split()]) == 0
    results, (printed, logged) = read("new/run.json"), capfd.readouterr()
    assert "measuring image-64" in logged
    assert results["complete"]
    assert results["versions"]["torch"] in torch.__version__
    assert results["hardware"]["threads"] == torch.get_num_threads()
    assert "commit" in results
    assert list(results["workloads"]) == ["image-64"]
    for text in ("p99 ms", "transformers-matmul", "the convolution", "image-64: speed over"):
        assert text in printed
    with Image.open("run.png") as picture:
        assert picture.format == "PNG"
    assert [path.name for path in Path("new").iterdir()] == ["run.json"]


@pytest.mark.parametrize(("slowdown", "status"), [(1e6, 0), (1e-6, 1)])
def test_compare_fails_on_a_regression_from_a_stored_run(bench, slowdown, status):
    earlier = stored_run()
    earlier["workloads"]["image-64"]["contenders"]["ours"]["ms"] *= slowdown
    earlier["concurrent"]["ways"]["direct"]["requests_per_s"] *= slowdown
    Path("old.json").write_text(json.dumps(earlier))
    options = "--workloads image-64,concurrent --contenders ours,transformers --seconds 0"
    assert bench(f"{options} --compare old.json --json new.json") == status
    names = "image-64: transformers", "image-64: roofline", "concurrent: direct"
    verdicts = {row["name"]: row["met"] for row in read("new.json")["comparison"]}
    assert verdicts == {f"{name} / ours": status == 0 for name in names}


def keys_of(results):
    return {key: keys_of(x) if isinstance(x, dict) else None for key, x in results.items()}


def test_a_run_has_the_keys_of_a_stored_one(bench):
    options = "--workloads image-64,concurrent --contenders ours,transformers,graph --seconds 0"
    assert bench(f"{options} --json run.json") == 0
    now, stored = read("run.json"), stored_run()
    assert keys_of(now | {"config": {}}) == keys_of(stored | {"config": {}})


def test_a_failed_implementation_is_exit_1(bench, monkeypatch):
    monkeypatch.setattr(LoadedModel, "build", lambda self, name: 1 / 0)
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
    assert len(targets) == 13
    cores = figures["cores"]
    photos = targets[f"12 MP JPEGs on {cores} cores, over a bare decode on one"]
    assert photos == (figures["photos_decode_ms"] / figures["photos_prepare_ms"], 0.55 * cores)
    hit = targets["a cache hit over a miss, small tower"]
    assert hit == (figures["cache_miss_ms"] / figures["cache_hit_ms"], 5)
    assert targets["accelerate's check for changes, ms"] == (figures["change_check_ms"], 0.2)
    assert ("clip_speedup" in figures) == bool(find_spec("av"))
    assert all(name in printed for name in targets)
    assert targets["graphs"] == (64, 64)
    assert targets["mean padding, %"] == pytest.approx((4.5, 5), abs=0.05)
    assert targets["prepare_images over the processor, array"] == (figures["array_speedup"], 5)
    assert targets["check, plan and layout, new grid, us"] == (figures["new_grid_us"], 500)


def test_all_means_those_that_can_run_here(bench, monkeypatch, capsys):
    built = []
    monkeypatch.setattr(LoadedModel, "build", lambda self, name: built.append(name) or 1 / 0)
    bench("--workloads batch --contenders all")
    assert built[-2:] == ["graph", "graph-compiled"]
    assert "leaving out graph-fa3 and graph-fa3-compiled: Flash" in capsys.readouterr().err


def test_profile(bench, capsys):
    assert bench("--profile --workloads batch") == 0
    assert "aten::addmm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workloads image-65", "unknown 'image-65' in --workloads"),
        ("--contenders ours,", "unknown '' in --contenders"),
        ("--workloads concurrent --contenders graph", "concurrent cannot run: it needs ours"),
        ("--workloads concurrent --profile", "concurrent cannot run"),
        ("--workloads stream --compare old.json", "no ratio"),
        ("--contenders transformers --compare old.json", "no ratio"),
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
    monkeypatch.setattr(LoadedModel, "__init__", lambda *given: pytest.fail("the run began"))
    monkeypatch.setattr(kernel_sweep, "why_unusable", lambda *given: "no Triton")
    Path("file").touch()
    Path("old.json").symlink_to(STORED_RUN)
    capsys.readouterr()
    assert bench(options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_plot_without_matplotlib_names_the_extra(bench, monkeypatch, capsys):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert bench("--plot a.png") == 2
    assert "pip install matplotlib, or the plot extra" in capsys.readouterr().err


def test_help_lists_the_baselines(bench, capsys):
    with pytest.raises(SystemExit):
        bench("--help")
    assert "graph-compiled" in "".join(capsys.readouterr().out.split())


def test_the_profile_dtype_and_seconds_reach_the_measurement(bench, monkeypatch):
    seconds, time_in_turns = [], speed.time_in_turns

    def recording(passes, device, given, *rest, **options):
        seconds.append(given)
        return time_in_turns(passes, device, 0, *rest, **options)

    monkeypatch.setattr(speed, "time_in_turns", recording)
    Path("small.toml").write_text("token_budgets = [12]")
    options = "--config small.toml --dtype bf16 --seconds 7 --json run.json"
    assert bench(f"--workloads batch --contenders ours {options}") == 0
    results = read("run.json")
    assert (results["config"]["token_budgets"], results["dtype"]) == ([12], "bfloat16")
    assert set(seconds) == {7}

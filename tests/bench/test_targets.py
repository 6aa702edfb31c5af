import json

import pytest

from mm_encoder_graphs.bench.settings import IMPLEMENTATIONS, WORKLOADS
from mm_encoder_graphs.bench.targets import read_earlier_ratios, regression_targets, speed_targets
from tests.support.bench import made_up_results, settings_for

EVERYTHING = settings_for("model", workloads=WORKLOADS, implementations=IMPLEMENTATIONS)


def verdicts(targets):
    return {target["name"]: target["met"] for target in targets}


def test_gpu_targets_are_met_missed_or_not_measured():
    results = made_up_results(
        image_64={"floor": 0.4, "ours": 1, "transformers": 4, "graph": 2, "graph-fa3": 1.39},
        image_256={"floor": 1, "ours": 2, "transformers": 90, "transformers-matmul": 7.9},
        image_1024={"floor": 5.9, "ours": 10, "graph-fa3": 12},
        image_4096={"floor": 61, "ours": 100, "graph-fa3": 131, "graph-fa3-compiled": 104},
        image_16384={"floor": 1, "ours": 1000, "graph-fa3": 1000},
        video={"floor": 1, "graph": 2},
    )
    results["startup"]["ours"] = {"graphs": 64, "capture_seconds": 14, "graph_mib": 1025}
    assert verdicts(speed_targets(results)) == {
        "image-64: speed over transformers": True,
        "image-64: speed over graph-fa3": False,
        "image-256: speed over transformers": False,  # a slow convolution does not count
        "image-256: speed over graph-fa3": None,
        "image-1024: speed over graph-fa3": True,
        "image-1024: share of the roofline": False,
        "image-4096: speed over graph-fa3": False,  # against the faster form
        "image-4096: share of the roofline": True,
        "image-16384: speed over graph-fa3": True,
        "capture, seconds": True,
        "graph memory, MiB": False,
    }


def test_no_graphs_meet_no_capture_target():
    results = made_up_results()
    results["startup"]["ours"] = {"graphs": 0, "capture_seconds": 0.1, "graph_mib": 0}
    assert set(verdicts(speed_targets(results)).values()) == {None}


def test_a_cpu_must_only_keep_up_with_transformers():
    results = made_up_results("cpu", image_64={"floor": 1, "ours": 2, "transformers": 2})
    assert verdicts(speed_targets(results)) == {"image-64: speed over transformers": True}


@pytest.mark.parametrize(
    ("changes", "failing"),
    [
        ({"floor": 3, "ours": 6, "ours-eager": 9, "transformers": 30, "graph": 12}, []),
        ({"ours-eager": 2}, []),
        ({"ours": 2.2}, []),
        ({"ours": 2.3}, ["graph", "roofline"]),
        ({"ours": 2.7}, ["transformers", "graph", "roofline"]),
        ({"graph": None}, ["graph"]),
    ],
)
def test_only_a_ratio_that_fell_or_vanished_is_a_regression(tmp_path, changes, failing):
    times = {"floor": 1, "ours": 2, "ours-eager": 3, "transformers": 10, "graph": 4}
    (path := tmp_path / "old.json").write_text(json.dumps(made_up_results(video=times)))
    now = made_up_results(video={name: ms for name, ms in (times | changes).items() if ms})
    found = verdicts(regression_targets(read_earlier_ratios(path, now, EVERYTHING), now))
    assert len(found) == 3
    assert [name for name in found if not found[name]] == [f"video: {x} / ours" for x in failing]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a file that"),
        ("[]", "not a file that"),
        (made_up_results() | {"format": 2}, "not a file that"),
        (made_up_results() | {"workloads": {"video": {}}}, "not a file that"),
        (made_up_results() | {"dtype": "float16"}, "dtype 'float16', but this run has 'bfloat16'"),
        (made_up_results(video={"floor": 1, "graph": 2}), "no ratio to ours"),
        (made_up_results() | {"mode": "host", "workloads": None}, "mode 'host'"),
    ],
)
def test_a_file_that_cannot_be_compared_is_refused(tmp_path, content, message):
    path = tmp_path / "old.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=message):
        read_earlier_ratios(path, made_up_results(), EVERYTHING)


@pytest.mark.parametrize(("rate", "met"), [(199, False), (200, True)])
def test_submit_must_have_twice_the_throughput(rate, met):
    ways = {"submit": {"requests_per_s": rate}, "direct": {"requests_per_s": 100}}
    assert speed_targets(made_up_results() | {"concurrent": {"ways": ways}})[0]["met"] is met

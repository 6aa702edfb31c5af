"""scripts/gpu_ci.sh, run in a stand-in checkout whose torch claims a GPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mm_encoder_graphs.cli import bench, main, tune

ROOT = Path(__file__).parents[1]
# Stands in for each stage's program: records its arguments, then runs the code that the test gives.
PROGRAM = """
import json, os, sys, time, warnings
from mm_encoder_graphs.errors import FallbackWarning
assert "TRITON_INTERPRET" not in os.environ
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if sys.argv[1] == "tune":
    open(sys.argv[-1], "w").close()
if sys.argv[1] == "bench" and "--kernels" not in sys.argv:
    print("follows", os.environ.get("MM_ENCODER_GRAPHS_TUNING"))
exec(os.environ.get({"bench": "BENCH", "tune": "TUNE"}.get(sys.argv[1], "SOAK"), ""))
"""
GPU_TEST = "import pytest\n@pytest.mark.gpu\ndef test_{}():\n    {}\n"


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    files = {
        "torch.py": "import os\nclass cuda:\n    is_available = lambda: 'NO_GPU' not in os.environ",
        "pytest.ini": "[pytest]\nmarkers = gpu\naddopts = -p xdist --maxprocesses=1",
        "mm_encoder_graphs/__main__.py": PROGRAM,
        "scripts/soak.py": PROGRAM,
        "test_fine.py": GPU_TEST.format("fine", "pass"),
    }
    for name in ("__init__.py", "errors.py"):
        files[f"mm_encoder_graphs/{name}"] = (ROOT / "mm_encoder_graphs" / name).read_text()
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(ROOT / "scripts/gpu_ci.sh", root / "scripts")
    return root


def start(checkout, *arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    inherited["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # other plug-ins take seconds to import
    return subprocess.Popen(
        [checkout / "scripts/gpu_ci.sh", *arguments],
        cwd=checkout.parent,
        env=inherited | {"PYTHON": sys.executable, "TRITON_INTERPRET": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(checkout, *arguments, **variables):
    with start(checkout, *arguments, **variables) as process:
        output, _ = process.communicate()
    return process.returncode, output


def calls(checkout):
    return [json.loads(line) for line in (checkout / "calls").read_text().splitlines()]


def test_all_stages_run_with_arguments_that_the_real_command_takes(checkout, monkeypatch):
    status, output = run(checkout, "out dir", BASELINE_DIR="old")
    assert (status, output.count(": passed in")) == (0, 16), output
    out = checkout.parent / "out dir"
    assert "test_fine" in (out / "tests.xml").read_text()
    *tunes_and_benches, soak = calls(checkout)
    tunes, benches = tunes_and_benches[:12], tunes_and_benches[12:]
    wanted = ["random:qwen3-vl-2b", "--calls", "10000", "--device", "cuda", "--json"]
    assert soak == [*wanted, str(out / "soak.json")]

    parsed = []
    monkeypatch.setattr(bench, "run", parsed.append)
    for arguments in benches:
        main(arguments)
    assert [(args.mode, args.model.removeprefix("random:")) for args in parsed] == [
        *(("speed", model) for model in ("qwen2-vl-7b", "qwen2.5-vl-7b", "qwen3-vl-8b")),
        *(("speed", model) for model in ("smolvlm-256m", "siglip-base-224")),
        *(("speed", model) for model in ("gemma-3-4b", "paligemma-3b-224", "glm-4.1v-9b")),
        *(("speed", model) for model in ("glm-ocr", "paddleocr-vl", "mistral-small-3.1")),
        ("speed", "llava-1.5-7b"),
        *(
            ("kernels", model)
            for model in ("qwen2.5-vl-7b", "qwen3-vl-8b", "glm-4.1v-9b", "glm-ocr")
        ),
    ]
    assert {(args.device, args.json.parent) for args in parsed} == {("cuda", out)}
    assert len({args.json for args in parsed}) == 16
    assert parsed[0].compare == checkout.parent / "old" / parsed[0].json.name

    monkeypatch.setattr(tune, "run", lambda args: args)
    tuned = [main(arguments) for arguments in tunes]
    assert [args.model for args in tuned] == [args.model for args in parsed[:12]]
    followed = [line[8:] for line in output.splitlines() if line.startswith("follows ")]
    assert followed == [str(args.out) for args in tuned]


def test_the_tests_get_every_core_whatever_openmp_is_told(checkout):
    (checkout / "conftest.py").write_text("import sys; print('given', *sys.argv)")
    _, output = run(checkout, "out", "tests", OMP_NUM_THREADS="1", OMP_THREAD_LIMIT="1")
    assert f" -n {min(8, len(os.sched_getaffinity(0)))}" in output


@pytest.mark.parametrize(
    ("stage", "action", "message"),
    [
        ("kernels", "sys.exit(1)", ""),
        ("kernels", "warnings.warn('fell back', FallbackWarning)", "fell back"),
        ("bench-qwen2-vl-7b", "time.sleep(60)", "ran past 3 seconds"),
    ],
    ids=["error", "fallback", "hang"],
)
def test_a_failed_stage_fails_the_run_but_not_the_next_stage(checkout, stage, action, message):
    status, output = run(checkout, "out", stage, "soak", BENCH=action, STAGE_SECONDS="3")
    assert status == 1
    assert message in output
    assert f"{stage}: FAILED" in output
    assert "soak: passed" in output


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pytest.skip('no')", "GPU tests were skipped: test_other"),
        ("pass\npytest.importorskip('absent')", "GPU tests were skipped: test_other"),
        ("assert 0", "1 failed"),
    ],
    ids=["skipped", "file skipped", "failed"],
)
def test_a_skipped_gpu_test_is_not_a_passed_one(checkout, body, message):
    (checkout / "test_other.py").write_text(GPU_TEST.format("other", body))
    status, output = run(checkout, "out", "tests")
    assert status == 1
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ((), {}, "usage:"),
        (("tests",), {}, "OUT_DIR comes before"),
        (("out", "soak", "bench"), {}, "unknown stage 'bench'"),
        (("out",), {"NO_GPU": "1"}, "sees no CUDA device"),
    ],
)
def test_refusals_run_and_write_nothing(checkout, arguments, variables, message):
    status, output = run(checkout, *arguments, **variables)
    assert status == 2
    assert message in output
    assert list(checkout.parent.iterdir()) == [checkout]
    assert not (checkout / "calls").exists()


def test_stopping_the_script_stops_the_stage(checkout):
    action = "print('pid', os.getpid()); time.sleep(60)"
    with start(checkout, "out", "soak", "kernels", SOAK=action) as process:
        pid = next(int(line[4:]) for line in process.stdout if line.startswith("pid"))
        began = time.monotonic()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert time.monotonic() - began < 50  # so it was not the sleep that ended
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert len(calls(checkout)) == 1

"""Ranks, in real processes that talk on loopback."""

import os
import re
import socket
import sys
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil
import pytest

import mm_encoder_graphs
from mm_encoder_graphs.batch.local import locked
from mm_encoder_graphs.batch.names import lock_name, name_hash
from tests.support.faulty_decoder import hung_worker, use_faulty_decoder
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_outputs, encode, forked

SCRIPT = """
from mm_encoder_graphs.cli import main
if __name__ == "__main__":
    raise SystemExit(main())
"""


pytestmark = pytest.mark.usefixtures("forks_share_the_fork_server")


@contextmanager
def torchrun(start_method, *arguments):
    """With "fork", torchrun and its ranks are forks of this process, which saves their imports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    launch += ["--monitor-interval", 0.01]
    # torchrun would reject any of our flags that abbreviates two of its own.
    flags = "--device cpu --dtype fp32 --kernels torch --fps 2 --max-frames 8 --min-pixels 3136"
    arguments = ["encode", *arguments, *flags.split()]

    def run():
        os.environ["PYTHONPATH"] = str(Path(mm_encoder_graphs.__file__).parents[1])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        os.environ["OMP_NUM_THREADS"] = "1"
        if start_method == "exec":
            command = [sys.executable, "-m", "torch.distributed.run", *launch]
            command += ["-m", "mm_encoder_graphs", *arguments]
            os.execv(sys.executable, list(map(str, command)))
        (script := Path("command.py").absolute()).write_text(SCRIPT)
        command = [*launch, "--start-method", "fork", "--run-path", script, *arguments]
        import_module("torch.distributed.run").main(list(map(str, command)))

    with forked(run) as launcher:
        try:
            yield launcher
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in psutil.Process(launcher.pid).children(recursive=True):
                    member.kill()


def names_of_rank(rank, count, suffix=""):
    names = (f"{number:02}{suffix}.png" for number in range(4 * count + 20))
    return [name for name in names if name_hash(f"{name}.safetensors") % 2 == rank][:count]


def write_all(names):
    seeds = {name: index % 11 for index, name in enumerate(names)}
    for name, seed in seeds.items():
        write_image(Path("in", name), seed)
    return seeds


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_job_leaves_no_worker_and_resumes_on_other_ranks(model, monkeypatch, capsys):
    def rank_1_of_2():
        os.environ.update(RANK="1", WORLD_SIZE="2")
        use_faulty_decoder(monkeypatch)
        encode(model, "in")

    seeds = write_all(names_of_rank(0, 4) + names_of_rank(1, 4) + names_of_rank(1, 1, "-hang"))
    out = Path("out")
    with forked(rank_1_of_2):
        worker = hung_worker()
        wait_until(lambda: len(list(out.glob("*.safetensors"))) == 4)
    wait_until(lambda: not psutil.pid_exists(worker))
    assert list(out.glob(".partial-1-*"))

    capsys.readouterr()
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        assert encode(model, "in") == 0
    assert sum(map(int, re.findall(r"(\d+) already done", capsys.readouterr().out))) == 4
    assert len(os.listdir(out)) == len(seeds)
    assert_outputs(out, seeds)


@pytest.mark.parametrize("start", ["fork", pytest.param("exec", marks=pytest.mark.exhaustive)])
def test_under_torchrun_a_rank_with_a_bad_file_lets_the_others_finish(model, start):
    seeds, [bad] = write_all(names_of_rank(1, 5)), names_of_rank(0, 1, "bad")
    Path("in", bad).touch()
    Path("list").write_text("\n".join([bad, *seeds]))
    Path("profile").write_text("")
    out, held_up = Path("out").absolute(), f"{min(seeds)}.safetensors"
    out.mkdir()
    (out / held_up).touch()  # rank 1 needs this name's lock to replace the file
    report = out / "failures.rank-0.jsonl"
    os.chdir("in")
    more = ["--config", "../profile", "--max-pixels", 9000]
    with torchrun(start, model, "--from-list", "../list", "--out", out, *more) as launcher:
        with locked(out / lock_name(held_up)):
            wait_until(lambda: report.exists() or not launcher.is_alive())
            time.sleep(1)  # if rank 0 did not wait, torchrun would now end rank 1
            assert launcher.is_alive()
        wait_until(lambda: not launcher.is_alive())
    assert launcher.exitcode == 1
    assert len(os.listdir(out)) == len(seeds) + 1
    assert_outputs(out, seeds)
    assert list(read_report(report)) == [os.path.abspath(bad)]

"""The real command line, in real processes, on loopback."""

import os
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import mm_encoder_graphs
from mm_encoder_graphs.batch.names import name_hash
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_is_result_of, encode


@contextmanager
def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]
    # torchrun would reject any of our flags that abbreviates two of its own.
    flags = "--device cpu --dtype fp32 --kernels torch --fps 2 --max-frames 8 --min-pixels 3136"
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--monitor-interval", 0.01]
    command += ["-m", "mm_encoder_graphs", "encode", *arguments, *flags.split()]
    environment = {
        "PYTHONPATH": str(Path(mm_encoder_graphs.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    process = psutil.Popen(list(map(str, command)), env=os.environ | environment)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in (*process.children(), process):
                member.kill()
        process.wait()


def names_of_rank(rank, count, prefix=""):
    names = (f"{prefix}{number}.png" for number in range(4 * count + 20))
    return [name for name in names if name_hash(f"{name}.safetensors") % 2 == rank][:count]


def write_all(names):
    seeds = {name: index % 11 for index, name in enumerate(names)}
    for name, seed in seeds.items():
        write_image(Path("in", name), seed)
    return seeds


def test_a_killed_job_resumes_on_another_number_of_ranks(model, monkeypatch, capsys):
    seeds, out = write_all(names_of_rank(0, 200) + names_of_rank(1, 900)), Path("out")
    with torchrun(model, "in", "--out", out) as launcher:
        first = out / f"{min(names_of_rank(1, 900))}.safetensors"
        while not first.exists():
            assert launcher.poll() is None
            time.sleep(0.005)
        [victim] = [child for child in launcher.children() if child.environ().get("RANK") == "1"]
        victim.send_signal(signal.SIGKILL)
        assert launcher.wait(120) != 0
    assert 0 < len(list(out.glob("*.safetensors"))) < len(seeds)
    assert list(out.glob(".partial-1-*"))

    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        assert encode(model, "in", "--min-pixels", 3136) == 0
    assert "already done" in capsys.readouterr().out
    assert set(os.listdir(out)) == {f"{name}.safetensors" for name in seeds}
    for name, seed in seeds.items():
        assert_is_result_of(out / f"{name}.safetensors", seed)


def test_a_rank_with_a_bad_file_lets_the_others_finish(model):
    seeds, [bad] = write_all(names_of_rank(1, 900)), names_of_rank(0, 1, "bad")
    Path("in", bad).touch()
    Path("list").write_text("\n".join([bad, *seeds]))
    Path("profile").write_text("")
    os.chdir("in")
    more = ["--config", "../profile", "--max-pixels", 9000]
    with torchrun(model, "--from-list", "../list", "--out", "../out", *more) as launcher:
        assert launcher.wait(300) == 1
    wanted = {f"{name}.safetensors" for name in seeds} | {"failures.rank-0.jsonl"}
    assert set(os.listdir("../out")) == wanted
    assert list(read_report(Path("../out/failures.rank-0.jsonl"))) == [os.path.abspath(bad)]

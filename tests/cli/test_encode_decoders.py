"""Decoders that crash or hang."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import mm_encoder_graphs
from mm_encoder_graphs.batch import decoders
from tests.support.faulty_decoder import UnloadableDecoder, hung_worker, use_faulty_decoder
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_outputs, encode

IN, OUT = Path("in"), Path("out")


@pytest.fixture(autouse=True)
def _faulty_decoder(monkeypatch):
    use_faulty_decoder(monkeypatch)


def write_files(good, bad=()):
    seeds = {name: number % 3 for number, name in enumerate(good)}
    for name in (*good, *bad):
        write_image(IN / name, seeds.get(name, 0))
    return seeds


def reasons():
    return {Path(path).name: text for path, text in read_report(OUT / "failures.jsonl").items()}


def test_every_run_reports_the_files_that_crash_and_does_the_rest(model):
    seeds = write_files([f"{number}.png" for number in range(9)], ["2-segfault.png", "3-exit.png"])
    for _ in range(2):
        assert encode(model, IN) == 1
        assert reasons() == {
            "2-segfault.png": "the decoder crashed on this file (signal 11, "
            f"{signal.strsignal(signal.SIGSEGV)})",
            "3-exit.png": "the decoder crashed on this file (exit status 3)",
        }
        assert len(os.listdir(OUT)) == 10
    assert_outputs(OUT, seeds)


def test_a_file_whose_decoder_was_killed_once_is_encoded(model):
    seeds = write_files(["killed.png"])
    assert encode(model, IN) == 0
    assert Path("killed").exists()
    assert_outputs(OUT, seeds)


def test_no_file_is_blamed_when_no_decoder_can_start(model, monkeypatch, capsys):
    write_files(["a.png"])
    monkeypatch.setattr(decoders, "decode", UnloadableDecoder())
    assert encode(model, IN) == 2
    assert "a decoder's process cannot start" in capsys.readouterr().err
    assert not os.listdir(OUT)


def test_a_hang_is_named_and_reported_and_long_work_is_not(model, monkeypatch, capsys):
    seeds = write_files(["0-slow.png", "1.png"], ["0-hang.png"])
    monkeypatch.setattr(decoders, "SLOW_SECONDS", 0.5)
    monkeypatch.setattr(decoders, "SMALL_FILE_HUNG_SECONDS", 1.2)
    assert encode(model, IN) == 1
    assert reasons() == {"0-hang.png": "the decoder hung on this file: no progress for 1.2 s"}
    assert "0-hang.png: the decoder has made no progress for 0.5 s" in capsys.readouterr().err
    assert not psutil.pid_exists(hung_worker())
    assert_outputs(OUT, seeds)


def test_ctrl_c_gets_out_of_a_hung_decoder(model):
    def interrupt():
        hung_worker()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    write_files([], ["hang.png"])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        assert encode(model, IN) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert not os.listdir(OUT)
    assert not psutil.pid_exists(hung_worker())


def test_a_decoders_warning_reaches_the_job_as_plain_text(model, capsys):
    write_files(["100%s\x1b[2J-warn.png"])
    assert encode(model, IN) == 0
    assert capsys.readouterr().err.count("100%s\\x1b[2J-warn.png: only page one") == 1


def test_the_fork_server_imports_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "selectors.py").write_text("raise SystemExit")
    script = """
import multiprocessing
from mm_encoder_graphs.cli import encode
encode._DECODER_IMPORTS = []
encode._start_fork_server()
multiprocessing.get_context("forkserver").Process(target=print, args=["started"]).start()
"""
    package = {"PYTHONPATH": str(Path(mm_encoder_graphs.__file__).parents[1])}
    command = [sys.executable, "-P", "-c", script]  # like the installed command
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | package) == b"started\n"

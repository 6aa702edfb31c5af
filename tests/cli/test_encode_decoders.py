"""Decoders that crash or hang. They are forked from the job, and so have the tests' patches."""

import faulthandler
import logging
import os
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest
from PIL import ImageFile

from mm_encoder_graphs.batch import decoders
from tests.support.media_files import read_report, write_image
from tests.support.media_jobs import assert_outputs, encode

IN, OUT = Path("in"), Path("out")
BAD_HEIGHT = 33


def write_files(good, bad):
    seeds = {f"{number:02}.png": number % 3 for number in range(good)}
    for name, seed in seeds.items():
        write_image(IN / name, seed)
    for name in bad:
        write_image(IN / name, height=BAD_HEIGHT)
    return seeds


def on_bad_files(monkeypatch, action):
    load = ImageFile.ImageFile.load

    def faulty(image):
        if image.height == BAD_HEIGHT:
            action()
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", faulty)


def segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def reasons():
    return {Path(path).name: text for path, text in read_report(OUT / "failures.jsonl").items()}


@pytest.mark.parametrize(
    ("fault", "cause"), [(segfault, "signal 11, Segm"), (lambda: os._exit(3), "exit status 3")]
)
def test_every_run_reports_the_files_that_crash_and_does_the_rest(model, monkeypatch, fault, cause):
    bad = ["05-bad.png", "06-bad.png", "30-bad.png"]
    seeds = write_files(37, bad)
    on_bad_files(monkeypatch, fault)
    for _ in range(2):
        assert encode(model, IN) == 1
        assert list(reasons()) == bad
        assert all(f"crashed on this file ({cause}" in text for text in reasons().values())
        assert len(os.listdir(OUT)) == 38
    assert_outputs(OUT, seeds)


def test_a_file_whose_decoder_was_killed_once_is_encoded(model, monkeypatch):
    def die_once():
        if not Path("killed").exists():
            Path("killed").touch()
            signal.raise_signal(signal.SIGKILL)

    write_files(0, ["a.png"])
    on_bad_files(monkeypatch, die_once)
    assert encode(model, IN) == 0
    assert Path("killed").exists()
    assert os.listdir(OUT) == ["a.png.safetensors"]


def test_no_file_is_blamed_when_the_fork_server_is_killed(model, monkeypatch, capsys):
    write_files(0, ["a.png"])
    on_bad_files(monkeypatch, lambda: (os.kill(os.getppid(), signal.SIGKILL), os._exit(1)))
    assert encode(model, IN) == 2
    assert "the process that starts decoders has ended" in capsys.readouterr().err
    assert not os.listdir(OUT)


def test_a_hang_is_named_and_reported_and_long_work_is_not(model, monkeypatch, capsys):
    seeds, decode = write_files(3, ["00-bad.png"]), decoders.decode

    def like_a_long_video(path, *arguments):
        end = time.monotonic() + 6
        while path.endswith("00.png") and time.monotonic() < end:
            arguments[-1].is_set()  # polling the stop flag sends the job a heartbeat
            time.sleep(0.01)
        return decode(path, *arguments)

    on_bad_files(monkeypatch, signal.pause)
    monkeypatch.setattr(decoders, "decode", like_a_long_video)
    monkeypatch.setattr(decoders, "SLOW_SECONDS", 1)
    monkeypatch.setattr(decoders, "HUNG_SECONDS", 20)  # which gives a small file 4 s
    assert encode(model, IN) == 1
    assert reasons() == {"00-bad.png": "the decoder hung on this file: no progress for 4 s"}
    assert "00-bad.png: the decoder has made no progress for 1 s" in capsys.readouterr().err
    assert_outputs(OUT, seeds)


def test_ctrl_c_gets_out_of_a_hung_decoder(model, monkeypatch):
    job, others = os.getpid(), set(psutil.Process().children())

    def hang():
        Path("pid").write_text(str(os.getpid()))
        for pid in (os.getppid(), os.getpid(), job):  # a terminal signals them all
            os.kill(pid, signal.SIGINT)
        signal.pause()

    write_files(0, ["a.png"])
    on_bad_files(monkeypatch, hang)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert encode(model, IN) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert not os.listdir(OUT)
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert set(psutil.Process().children()) <= others


def test_a_decoders_warning_reaches_the_job_as_plain_text(model, monkeypatch, capsys):
    decode = decoders.decode

    def warning(path, *arguments):
        logging.getLogger("mm_encoder_graphs.media").warning("%s: only page one", path)
        return decode(path, *arguments)

    write_image(IN / "100%s\x1b[2J.png")
    monkeypatch.setattr(decoders, "decode", warning)
    assert encode(model, IN) == 0
    assert capsys.readouterr().err.count("100%s\\x1b[2J.png: only page one") == 1

"""Threads change nothing but the time: not the order, the errors or the pixels."""

import io
import tarfile
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from mm_encoder_graphs.media import parallel
from mm_encoder_graphs.media.parallel import in_parallel, reserve_pixels
from mm_encoder_graphs.media.preprocess import Preprocessor
from tests.support.media_files import noise, tiff, write_image
from tests.support.submitting import SECONDS
from tests.support.videos import QWEN2, preprocessor

PICTURES = [noise(seed, 56, 56) for seed in range(9)]


@pytest.fixture(autouse=True)
def _three_threads_that_all_end(set_threads, monkeypatch):
    monkeypatch.setattr("mm_encoder_graphs.media.jobs._QUICK_BYTES", 1000)
    set_threads(3)
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def prepare(images):
    return [each.frames[0, 0].numpy() for each in preprocessor(QWEN2).prepare_images(images)]


def png(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def readers(monkeypatch):
    """The thread that read each picture. The pool's are slow, so that the caller gets ahead."""
    found, prepare_image = [], Preprocessor.prepare_image

    def watched(*given, **options):
        found.append(thread := threading.current_thread())
        time.sleep(0 if thread is threading.main_thread() else 0.005)
        return prepare_image(*given, **options)

    monkeypatch.setattr(Preprocessor, "prepare_image", watched)
    return found


def test_jobs_run_together_and_finish_in_order():
    barrier, running, most = threading.Barrier(3, timeout=SECONDS), set(), []

    def job(number):
        running.add(number)
        most.append(len(running))
        barrier.wait()
        running.remove(number)
        return number

    assert list(in_parallel((partial(job, n) for n in range(30)), 3)) == list(range(30))
    assert max(most) == 3


def test_the_first_error_in_order_wins_even_over_the_iterators_own():
    second_has_failed = threading.Event()

    def first():
        assert second_has_failed.wait(SECONDS)
        raise KeyError

    def second():
        second_has_failed.set()
        raise IndexError

    def jobs(*given):
        yield from given
        raise OSError

    with pytest.raises(KeyError):
        list(in_parallel(jobs(first, second), 3))
    results = in_parallel(jobs(int, str), 3)
    assert [next(results), next(results)] == [0, ""]
    with pytest.raises(OSError):  # noqa: PT011
        next(results)


def test_few_jobs_are_begun_ahead_and_closing_stops_them():
    stop, begun = threading.Event(), []

    def jobs():
        while True:
            begun.append(None)
            yield int if len(begun) == 1 else partial(stop.wait, SECONDS)

    results = in_parallel(jobs(), 3, stop=stop)
    assert next(results) == 0
    results.close()
    assert (len(begun), stop.is_set()) == (6, True)


def test_large_pictures_are_not_decoded_together(monkeypatch):
    monkeypatch.setattr(parallel, "MAX_PIXELS", 100)
    held, peaks = [], []

    def job(pixels):
        reserve_pixels(pixels)
        held.append(pixels)
        peaks.append(sum(held))
        time.sleep(0.002)
        held.remove(pixels)

    list(in_parallel([partial(job, n) for n in (60, 60, 100, 30, 30, 30, 90, 10)], 3))
    assert (len(peaks), max(peaks)) == (8, 100)


def test_a_picture_reserves_its_pixels(monkeypatch):
    reserved = []
    monkeypatch.setattr(parallel._Pool, "reserve", lambda _, pixels: reserved.append(pixels))
    prepare([png(noise(0, 40, 50)), png(noise(0, 30, 30))])
    assert set(reserved) == {0, 900, 2000}


def test_jobs_share_torchs_threads_and_leave_its_setting_alone(set_threads):
    if not parallel._set_openmp_threads:
        pytest.skip("this torch has no OpenMP")
    set_threads(6)
    assert list(in_parallel([torch.get_num_threads] * 4, 3)) == [2] * 4
    found = []
    later = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
    later.start()
    later.join()
    assert (torch.get_num_threads(), found) == (6, [6])


def test_a_system_without_more_threads_still_gives_the_result(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert np.array_equal(prepare(PICTURES), PICTURES)


@pytest.mark.parametrize(("threads", "count"), [(1, 9), (3, 1)])
def test_one_thread_or_one_picture_needs_no_other(readers, set_threads, threads, count):
    set_threads(threads)
    prepare(PICTURES[:count])
    assert readers == [threading.main_thread()] * count


@pytest.mark.parametrize("inference_mode", [False, True])
def test_every_usual_input_is_read_in_the_background(readers, tmp_path, inference_mode):
    paths = [write_image(tmp_path / f"{n}.png", n, 56, 56) for n in range(9)]
    with Image.open(paths[4]) as lazy, open(paths[5], "rb") as file:
        given = [paths[0], str(paths[1]), png(PICTURES[2]), io.BytesIO(png(PICTURES[3])), lazy]
        given += [file, PICTURES[6], torch.from_numpy(PICTURES[7]), Image.fromarray(PICTURES[8])]
        with torch.inference_mode(inference_mode):
            assert np.array_equal(prepare(given), PICTURES)
    assert np.array_equal(prepare(iter(paths)), PICTURES)
    assert np.array_equal(prepare(map(png, PICTURES)), PICTURES)
    assert threading.main_thread() not in readers


def test_small_arrays_and_prepared_pictures_start_no_thread(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread started"))
    assert len(prepare(preprocessor(QWEN2).prepare_images([noise(0, 8, 8)] * 4))) == 4


def test_inputs_that_share_a_file_are_read_by_the_caller(readers):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for number, data in enumerate(map(png, PICTURES[:3])):
            (member := tarfile.TarInfo(str(number))).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    file, image = io.BytesIO(png(PICTURES[3])), Image.open(io.BytesIO(png(PICTURES[4])))
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        first, second, third = map(tar.extractfile, tar)
        found = prepare([first, second, Image.open(third), file, Image.open(file), image, image])
    assert np.array_equal(found, [PICTURES[n] for n in (0, 1, 2, 3, 3, 4, 4)])
    assert set(readers) == {threading.main_thread()}


def one_array(_):
    buffer = np.empty_like(PICTURES[0])
    for picture in PICTURES:
        buffer[:] = picture
        yield buffer


def one_path(folder):
    for number in range(len(PICTURES)):
        yield write_image(folder / "frame.png", number, 56, 56)
        (folder / "frame.png").unlink()


def closed_files(_):
    for picture in PICTURES:
        with io.BytesIO(png(picture)) as file:
            yield file


def one_image(_):
    return ImageSequence.Iterator(Image.open(io.BytesIO(tiff(*PICTURES))))


@pytest.mark.parametrize("pictures", [one_array, one_path, closed_files, one_image])
def test_an_iterator_may_reuse_what_it_has_yielded(readers, tmp_path, pictures):
    assert np.array_equal(prepare(pictures(tmp_path)), PICTURES)


@pytest.mark.parametrize("kind", [list, iter])
def test_warnings_and_errors_come_in_order_and_name_their_files(readers, tmp_path, warnings, kind):
    paths = [tmp_path / f"{number}.png" for number in range(8)]
    for path in paths:
        blank = np.dstack([PICTURES[0], np.zeros((56, 56), np.uint8)])
        path.write_bytes(b"junk" if path in paths[4:6] else png(blank))
    with pytest.raises(ValueError, match=r"^item 4: .*4\.png: not a supported"):
        prepare(kind(paths))
    assert [text.partition(":")[0] for text in warnings()] == [repr(str(p)) for p in paths[:4]]

"""Run a part of a test in a forked child, where a hang or damage ends with the child."""

import faulthandler
import multiprocessing
import sys
import warnings

SECONDS = 120  # only so that a deadlock ends the test


def in_a_child(work):
    """Asserts that `work` returns, and that the child then exits."""

    def watched():
        faulthandler.dump_traceback_later(SECONDS, exit=True, file=sys.__stderr__)
        work()

    child = multiprocessing.get_context("fork").Process(target=watched)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # threads are the point
        child.start()
    child.join(2 * SECONDS)
    child.kill()
    assert child.exitcode == 0

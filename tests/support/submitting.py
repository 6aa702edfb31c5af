"""Requests for `submit`, and a view of the rounds that it runs."""

import threading

import torch

from tests.support.media_files import clip, noise
from tests.support.models import assert_matches, stacked

SECONDS = 120  # only so that a deadlock ends the test


def tiny(seed):
    """A picture of 4 tokens."""
    return noise(seed, 56, 56)


def prepared(encoder, seed):
    return encoder.preprocessor.prepare_images([tiny(seed)])


def video(encoder, rounds):
    """A prepared video that takes `rounds` rounds: two 16-token frames fill the largest graph."""
    encoder.preprocessor.min_pixels = encoder.preprocessor.max_pixels = 112 * 112
    (made,) = encoder.preprocessor.prepare_videos([clip(4 * rounds, 112, 112)], frame_rate=2)
    encoder.preprocessor.min_pixels = encoder.preprocessor.max_pixels = None
    assert made.grid == (2 * rounds, 8, 8)
    return [made]


def assert_same(future, wanted):
    out = future.result(SECONDS)
    assert torch.equal(out.grid_thw, wanted.grid_thw)
    assert_matches(out, stacked(wanted))
    return out


def on_each_round(encoder, monkeypatch, action=lambda number: None):
    """Calls `action(round's number)` before each round. Returns the list of the rounds' grids."""
    rounds, encode = [], encoder.engine.run

    def watched(items, *rest):
        if threading.current_thread() is not threading.main_thread():
            rounds.append([item.grid for item in items])
            action(len(rounds))
        return encode(items, *rest)

    monkeypatch.setattr(encoder.engine, "run", watched)
    return rounds

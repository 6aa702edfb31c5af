"""A checkpoint that must not load."""

import pytest

from mm_encoder_graphs import VisionEncoder
from mm_encoder_graphs.errors import CheckpointError


def assert_refused(folder, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        VisionEncoder.from_pretrained(folder, "cpu")
    assert "\n" not in str(caught.value)

"""The plug-in's lines in SGLang's log."""

import logging

TESTED_RELEASE = "1.0.1"
STATS_SECONDS = 10.0  # between log lines of statistics

logger = logging.getLogger("sglang.mm_encoder_graphs")
# `sglang.Engine` logs only errors by default, which would hide which tower is in use.
logger.setLevel(logging.INFO)


def warn_of_stock_tower(reason: str) -> None:
    logger.warning("mm_encoder_graphs keeps SGLang's own vision tower: %s", reason)


def version_mismatch(difference: object) -> str:
    return f"this SGLang differs from the one supported ({difference}); use SGLang {TESTED_RELEASE}"

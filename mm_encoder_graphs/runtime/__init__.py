"""One call: check it, cut it into replays, stage its pixels, replay, and count."""

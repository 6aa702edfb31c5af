"""Run a call: check it, cut it into replays, stage its pixels, replay, and update the stats."""

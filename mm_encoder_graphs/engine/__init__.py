"""Runs a tower under graphs. Start with `engine.py`; `scheduler.py` feeds it."""

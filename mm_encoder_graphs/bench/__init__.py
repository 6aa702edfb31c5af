"""What the commands `check`, `tune` and `bench` run. Nothing here is public API.

Each checks a result against an `Expected` (engine/cases.py) before it trusts a time. Times come
from timing.py, and whatever can crash or hang runs in the child process of isolation.py.
"""

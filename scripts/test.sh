#!/usr/bin/env bash
# Install what is needed, then run ruff, mypy and pytest. Arguments go to pytest.
# Compiling for GPUs, the tests that download trained models, and the wider grids run only where the
# arguments ask for them: -m compile, -m trained, -m exhaustive.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"
cd "$root"

ruff check .
ruff format --check .
mypy
OMP_NUM_THREADS=1 python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal \
    -m "not compile and not trained and not exhaustive" "$@"

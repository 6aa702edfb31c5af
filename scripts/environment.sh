# shellcheck shell=bash
# Sourced by the other scripts: makes the project's environment if need be, and puts it on PATH.
#   PYTHON       the interpreter to make it from (default: python3)
#   VENV         where it lives (default: .venv in the checkout)
#   CONSTRAINTS  a pip constraints file, to install other versions than the newest

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}
wanted=$(cat "$root/pyproject.toml" "${CONSTRAINTS:-/dev/null}" && echo "$root")

if [[ ! -f $venv/installed-from || $(<"$venv/installed-from") != "$wanted" ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Python 3.11 or later is needed; set PYTHON to one." >&2
        exit 2
    fi
    echo "Installing into $venv. With torch this is several GB, and takes a few minutes." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile ${CONSTRAINTS:+--constraint "$CONSTRAINTS"} \
        --editable "${root}[dev]"
    echo "$wanted" >"$venv/installed-from"
fi
PATH=$(cd "$venv/bin" && pwd):$PATH
export HF_HUB_DISABLE_TELEMETRY=1
# Bytecode is made only for what gets imported, a small part of torch, so it must be kept.
unset PYTHONDONTWRITEBYTECODE

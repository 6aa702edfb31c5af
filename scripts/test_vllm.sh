#!/usr/bin/env bash
# Test the plug-in against the official vLLM, on the CPU. Arguments go to pytest.
# The tests marked `exhaustive` start many more engines, and run only when asked for: -m "".
#
# vLLM pins its own torch and transformers, so it gets an environment of its own (about 9 GB):
# .venv-vllm in the checkout, or the folder that VLLM_VENV names.
# VLLM_RELEASE picks another supported release, such as 0.35.0.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VLLM_VENV:-.venv-vllm} release=${VLLM_RELEASE:-0.36.0}
unset VLLM_VENV VLLM_RELEASE # vLLM warns about every variable with its prefix that it does not know
python=$venv/bin/python

[[ -x $python ]] || python3 -m venv "$venv"
if [[ ! -x $venv/bin/uv ]]; then
    "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip
    "$python" -m pip install --quiet uv # it installs vLLM many times faster than pip
fi
"$venv/bin/uv" pip install --quiet --python "$python" \
    "vllm==$release" pytest hypothesis num2words scikit-image \
    --editable '.[video]' --editable tests/vllm/cpu_platform

# This turns on the test platform and the collection of tests/vllm, whose conftest.py keeps vLLM
# on loopback and its telemetry off.
export MM_ENCODER_GRAPHS_TEST_VLLM=1
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
unset MM_ENCODER_GRAPHS
unset PYTHONDONTWRITEBYTECODE # uv writes none, so each engine process would compile vLLM anew
exec "$python" -m pytest tests/vllm -rs --durations=5 -m "not exhaustive" "$@"

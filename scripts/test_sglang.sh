#!/usr/bin/env bash
# Test the plug-in against the official SGLang, on the CPU. Arguments go to pytest.
# The tests marked `exhaustive` start many more engines, and run only when asked for: -m "".
#
# SGLang pins its own torch and transformers, so it gets an environment of its own (about 6 GB):
# .venv-sglang in the checkout, or the folder that SGLANG_VENV names.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${SGLANG_VENV:-.venv-sglang}
python=$venv/bin/python
PATH=$PATH:/usr/sbin:/sbin
if ! unshare --net --map-root-user ip link set lo up; then
    echo "These tests need a network namespace: unshare, iproute2 and user namespaces." >&2
    exit 2
fi

[[ -x $python ]] || python3 -m venv "$venv"
[[ -x $venv/bin/uv ]] || "$python" -m pip install --quiet uv
"$venv/bin/uv" pip install --quiet --python "$python" sglang==1.0.1 --no-deps
"$venv/bin/uv" pip install --quiet --python "$python" \
    --requirement scripts/sglang-requirements.txt av==18.1.1 pytest hypothesis --editable .

# SGLang decodes videos with torchcodec, which looks for FFmpeg's libraries. PyAV brings them.
ffmpeg=$(realpath "$venv"/lib/python*/site-packages/av.libs)
for library in "$ffmpeg"/lib{av,sw}*-*.so.*; do
    name=${library##*/} version=${library##*.so.}
    ln -sf "$name" "$ffmpeg/${name%%-*}.so.${version%%.*}"
done
export LD_LIBRARY_PATH=$ffmpeg${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# This turns on the collection of tests/sglang, whose conftest.py has SGLang's settings.
export MM_ENCODER_GRAPHS_TEST_SGLANG=1 SGLANG_HOST_IP=127.0.0.1 OMP_NUM_THREADS=1
export PYTHONPATH=$PWD/tests/sglang/stand_ins
unset MM_ENCODER_GRAPHS
unset PYTHONDONTWRITEBYTECODE # uv writes none, so each process would compile SGLang anew
# SGLang's port probes bind every interface, so it gets a network with only loopback.
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh \
    "$python" -m pytest tests/sglang --durations=10 -m "not exhaustive" "$@"

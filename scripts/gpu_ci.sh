#!/usr/bin/env bash
# The checks that need a GPU, from this checkout, with no install and no network.
# docs/testing.md describes the stages, their files and the variables below.
set -uo pipefail

models=(qwen2-vl-7b qwen2.5-vl-7b qwen3-vl-8b smolvlm-256m siglip-base-224)
models+=(gemma-3-4b paligemma-3b-224 glm-4.1v-9b glm-ocr paddleocr-vl mistral-small-3.1 llava-1.5-7b)
all_stages=(tests tune "${models[@]/#/bench-}" kernels soak)
python=${PYTHON:-$(command -v python || echo python3)}
limit=${STAGE_SECONDS:-455} # with the grace below, under 8 minutes
grace=20 # pytest-xdist waits 10 s for a worker that hangs

refuse() {
  echo "error: $1" >&2
  exit 2
}

is_stage() {
  local known
  for known in "${all_stages[@]}" "${models[@]/#/tune-}"; do
    if [[ $1 == "$known" ]]; then return 0; fi
  done
  return 1
}

absolute() {
  if [[ $1 == /* ]]; then echo "$1"; else echo "$PWD/$1"; fi
}

# Runs Python for what is left of the stage's time. timeout gives it a process group of its own,
# which Ctrl-C does not reach, so it runs in the background and `interrupt` passes the signal on.
bounded() {
  local left=$((deadline - SECONDS)) status=124
  if ((left > 0)); then
    # On SIGINT pytest still writes its JUnit file and its tracebacks; on SIGTERM both are lost.
    timeout --signal=INT --kill-after="$grace" "$left" "$python" "$@" &
    running=$!
    wait "$running"
    status=$?
    running=
  fi
  if ((status && SECONDS >= deadline)); then echo "error: the stage ran past $limit seconds" >&2; fi
  return "$status"
}

# shellcheck disable=SC2329 # the trap calls it
interrupt() {
  if [[ -n ${running:-} ]]; then kill "$running" && wait "$running"; fi
  exit 130
}

# A fallback is an error. pytest has the same filter in pyproject.toml.
strictly() {
  bounded -W error::mm_encoder_graphs.errors.FallbackWarning "$@"
}

has_module() {
  "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"
}

run_tests() {
  local options=(-m gpu -ra --durations=10 --junitxml="$out/tests.xml") cores
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # or it would print their value
  # Most of the time goes into compiling kernels, on the CPU.
  if has_module xdist; then options+=(-n "$((cores < 8 ? cores : 8))" --dist worksteal); fi
  rm -f "$out/tests.xml"
  bounded -m pytest "${options[@]}" || return
  "$python" - "$out/tests.xml" <<'PYTHON'
import sys
from xml.etree import ElementTree

# This includes a file that is skipped whole, since it may hold GPU tests.
skipped = [case.get("name") for case in ElementTree.parse(sys.argv[1]).iterfind(".//skipped/..")]
if skipped:
    sys.exit(f"error: GPU tests were skipped: {', '.join(skipped)}")
PYTHON
}

run_tune() {
  local model status=0
  for model in "$@"; do
    deadline=$((SECONDS + limit)) # each model has a stage's time
    rm -f "$out/tuning-$model.json"
    strictly -m mm_encoder_graphs tune "random:$model" --device cuda \
      --out "$out/tuning-$model.json" || status=1
  done
  return "$status"
}

run_bench() {
  local options=(--device cuda --json "$out/bench-$1.json") table=$out/tuning-$1.json
  [[ -f $table ]] || table=
  if has_module matplotlib; then options+=(--plot "$out/bench-$1.png"); fi
  if [[ -n $baseline ]]; then options+=(--compare "$baseline/bench-$1.json"); fi
  MM_ENCODER_GRAPHS_TUNING=$table strictly -m mm_encoder_graphs bench "random:$1" "${options[@]}"
}

run_kernels() {
  local model status=0
  # Between them these have every kernel in each of its forms, and every head size.
  for model in qwen2.5-vl-7b qwen3-vl-8b glm-4.1v-9b glm-ocr; do
    deadline=$((SECONDS + limit))
    strictly -m mm_encoder_graphs bench "random:$model" --kernels --device cuda \
      --json "$out/kernels-$model.json" || status=1
  done
  return "$status"
}

run_stage() {
  case $1 in
    tests) run_tests ;;
    tune) run_tune "${models[@]}" ;;
    tune-*) run_tune "${1#tune-}" ;;
    bench-*) run_bench "${1#bench-}" ;;
    kernels) run_kernels ;;
    soak)
      # Or the reference would use cuDNN's attention, which plans anew for each length and thread.
      TORCH_CUDNN_SDPA_DEPRIORITIZED=1 strictly scripts/soak.py random:qwen3-vl-2b \
        --calls 10000 --device cuda --json "$out/soak.json"
      ;;
  esac
}

usage="usage: $0 OUT_DIR [STAGE...], with stages from: ${all_stages[*]}"
case ${1:-} in
  -h | --help) echo "$usage" && exit ;;
  "" | -*) refuse "$usage" ;;
esac
# Or `gpu_ci.sh tests` would run every stage, and write into the test suite.
if is_stage "$1"; then refuse "OUT_DIR comes before the stages; $usage"; fi
out=$(absolute "$1")
baseline=${BASELINE_DIR:+$(absolute "$BASELINE_DIR")}
if [[ $python == */* ]]; then python=$(absolute "$python"); fi
shift
stages=("$@")
(($#)) || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
  is_stage "$stage" || refuse "unknown stage '$stage'; $usage"
done

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
unset MM_ENCODER_GRAPHS_TUNING # one table cannot fit every model here
unset TRITON_INTERPRET # it would pass the kernels without compiling them
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
  refuse "$python sees no CUDA device"
mkdir -p "$out" || refuse "cannot create $out"

trap interrupt INT TERM
summary=() failed=0
for stage in "${stages[@]}"; do
  echo "== $stage"
  began=$SECONDS deadline=$((SECONDS + limit)) verdict=passed
  run_stage "$stage" || verdict=FAILED failed=1
  summary+=("$stage: $verdict in $((SECONDS - began)) s")
done
printf '%s\n' "== summary" "${summary[@]}"
exit "$failed"

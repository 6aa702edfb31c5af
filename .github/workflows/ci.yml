name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    # One stage for each job: a hosted runner's disk does not hold all the environments.
    strategy:
      fail-fast: false
      matrix:
        stage: [newest, trained, oldest, compile, vllm, sglang]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.stage == 'newest'
      - name: Allow the network namespaces that SGLang and Dask run in
        if: matrix.stage == 'sglang' || matrix.stage == 'newest'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run "$STAGE"
        env:
          STAGE: ${{ matrix.stage }}

  gpu:
    # Only people with write access can push or dispatch, so no pull request's code runs here.
    # Without a runner the job would wait for a day, so the variable GPU_RUNNER switches it on.
    if: >-
      vars.GPU_RUNNER == 'true'
      && (github.event_name == 'push' || github.event_name == 'workflow_dispatch')
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: bash scripts/gpu_ci.sh out/gpu
        env:
          PYTHON: ${{ vars.GPU_PYTHON }}
          BASELINE_DIR: ${{ vars.GPU_BASELINE_DIR }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results-${{ github.run_attempt }}
          path: out/gpu

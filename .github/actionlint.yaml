self-hosted-runner:
  labels: [gpu]
config-variables: [GPU_RUNNER, GPU_PYTHON, GPU_BASELINE_DIR]

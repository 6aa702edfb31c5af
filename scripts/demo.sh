#!/usr/bin/env bash
# Install what is needed, then encode three photographs.
#   scripts/demo.sh [CHECKPOINT]
# Without a checkpoint it uses Qwen3-VL-2B's tower, at full size, with random weights.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

model=${1:-random:qwen3-vl-2b}
out=$root/out/demo/$(basename "$model" | tr : -)
# scikit-image ships them: astronaut by NASA (public domain), chelsea by Stefan van der Walt and
# coffee by Rachel Michetti (both CC0).
photographs=$(python -c 'from importlib.resources import files; print(files("skimage") / "data")')

mm-encoder-graphs encode "$model" "$photographs"/{astronaut,chelsea,coffee}.png --out "$out"
python - "$out"/*.safetensors <<'PYTHON'
import sys

from mm_encoder_graphs import load_output

for path in sys.argv[1:]:
    out = load_output(path)
    print(path)
    print(
        f"  grid {out.grid_thw[0].tolist()}, embeddings {list(out.embeddings.shape)},",
        f"{len(out.deepstack)} deepstack levels",
    )
PYTHON

#!/usr/bin/env bash
# Install what is needed, then ask a trained model about a photo. Arguments go to demo.py.
#   scripts/demo.sh [MODEL] [--picture FILE] [--device DEVICE] [--dtype DTYPE]
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "$0")/environment.sh"

exec python "$root/scripts/demo.py" "$@"

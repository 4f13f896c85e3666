#!/usr/bin/env bash
# Writes tests/layouts/written again. The tools cannot share an environment, so there are three, in build/writers.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
writers=${WRITERS:-$scripts/../../build/writers}
mkdir -p "$writers"
cd "$writers" # Some of the tools leave logs where they run.

# An environment's name, its packages, and the scripts to run in it.
write() {
    [ -d "$1" ] || "${PYTHON:-python3}" -m venv "$1"
    # shellcheck disable=SC2086
    "$1/bin/python" -m pip install --quiet --no-compile torch==2.13.0 accelerate $2
    for tool in $3; do
        HF_HUB_OFFLINE=1 "$1/bin/python" "$scripts/with_$tool.py"
    done
}

write writers "llmcompressor==0.15.0 auto-round==0.16.1 bitsandbytes==0.51.0" "llmcompressor auto_round bitsandbytes"
write modelopt "nvidia-modelopt==0.49.0 transformers==5.27.1 requests" "modelopt transformers"
write gptqmodel "gptqmodel==7.3.6 compressed-tensors==0.13.0 transformers==5.27.1 requests" \
    "gptqmodel old_compressed_tensors"

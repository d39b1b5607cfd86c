#!/usr/bin/env bash
# `make gpu` runs this: the GPU's tests and the benchmark against TRL, with no downloads and no installation.
# Its argument is the folder of `make gpu-wheels`, which supplies all but torch and transformers.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if compgen -G "$1/*.whl" > /dev/null; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$work/site" "$1"/*.whl
fi
export PYTHONPATH="$PWD/src:$work/site${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
"$python" benchmarks/gpu/prepare.py "$work/site"

if "$python" -c 'import torch; raise SystemExit(not torch.cuda.is_available())'; then
    options=(--device cuda --shape 0.5B --tasks 8)
    tests=(-k "cuda or gpu")
elif [ -n "${REHEARSE:-}" ]; then
    echo "This is a rehearsal on the CPU. Its figures say nothing about a GPU."
    options=(--device cpu --shape tiny)
    tests=()
else
    echo "torch finds no GPU. To try the same steps on the CPU: make gpu REHEARSE=1" >&2
    exit 1
fi

# The table is wanted even if a test fails. The limits keep the whole under 8 minutes.
status=0
timeout 200 "$python" -m pytest -q -p no:cacheprovider tests/engines/test_devices.py "${tests[@]}" || status=1
timeout 260 "$python" benchmarks/against_trl "${options[@]}" --workloads tool passage --trl bfloat16 || status=1
exit $status

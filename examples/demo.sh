#!/bin/sh
# What `make demo` runs: the example sweep, on this machine's GPUs or on simulated ones.
set -eu
gpus=$(gpulease devices --json)
pool=
if [ "$gpus" = "[]" ]; then
    echo "This machine has no GPU, so the demo uses four simulated ones and trains on the CPU."
    pool="--simulate 4"
elif ! python -c "import cupy" 2>/dev/null; then
    cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
    python -m pip install --quiet "cupy-cuda${cuda}x[ctk]" ||
        echo "CuPy could not be installed, so the demo leases the GPUs but trains on the CPU."
fi
mkdir -p gpulease-runs
folder=$(mktemp -d gpulease-runs/demo-XXXX)
# shellcheck disable=SC2086
OPENBLAS_NUM_THREADS=1 gpulease run examples/sweep.sh --run-dir "$folder" $pool
grep -h accuracy "$folder"/logs/*.log

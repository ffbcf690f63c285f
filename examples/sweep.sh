#!/bin/bash
# A sweep over learning rate and width. bash runs it one job at a time, and gpulease on all GPUs:
#     gpulease run examples/sweep.sh
#gpulease --timeout 5m
cd "$(dirname "$0")" || exit 1

for hidden in 8 16 32 64; do
    for lr in 0.01 0.1 0.5; do
        python train.py --lr $lr --hidden $hidden
    done
done

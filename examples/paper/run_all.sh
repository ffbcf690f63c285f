#!/bin/bash
# The script of a paper's repository, written for bash and one GPU. In this folder: gpulease run run_all.sh
set -e

python prepare.py

for degree in 1 3 5 9; do
    bash scripts/train.sh $degree
    python evaluate.py --model runs/degree-$degree/model.npy --out runs/degree-$degree/error.txt
done

python plot.py

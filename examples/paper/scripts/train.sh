#!/bin/bash
export CUDA_VISIBLE_DEVICES=0
export PYTHONPATH=.
python train.py --degree "$1" --out "runs/degree-$1"

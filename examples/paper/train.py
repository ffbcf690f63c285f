"""Fits a polynomial. It needs no GPU, but says which one it would have."""

import argparse
import os
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--degree", type=int)
parser.add_argument("--out", type=Path)
args = parser.parse_args()

print(f"degree {args.degree} on GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}")
x, y = np.load("data/train.npy")
args.out.mkdir(parents=True, exist_ok=True)
np.save(args.out / "model.npy", np.polyfit(x, y, args.degree))

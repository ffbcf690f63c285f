"""A model's mean squared error on the test samples."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--out", type=Path)
args = parser.parse_args()

x, y = np.load("data/test.npy")
error = np.mean((np.polyval(np.load(args.model), x) - y) ** 2)
args.out.write_text(f"{error:.4f}\n")

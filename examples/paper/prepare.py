"""Noisy samples of a sine wave, for training and for testing."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
Path("data").mkdir(exist_ok=True)
for name, size in (("train", 20), ("test", 500)):
    x = rng.uniform(-1, 1, size)
    np.save(f"data/{name}.npy", [x, np.sin(3 * x) + rng.normal(0, 0.1, size)])

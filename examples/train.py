"""Train a small neural network to tell two spirals apart.

It uses the GPU through CuPy if that is installed, and NumPy on the CPU otherwise.
"""

import argparse
import os

import numpy

try:
    import cupy as xp

    xp.zeros(1)
except Exception:
    xp = numpy


def spirals(count, seed):
    rng = numpy.random.default_rng(seed)
    labels, radius = rng.integers(0, 2, count), rng.uniform(0.1, 1, count)
    angle = 7 * radius + numpy.pi * labels + rng.normal(0, 0.2, count)
    return xp.asarray(numpy.stack([radius * numpy.cos(angle), radius * numpy.sin(angle)], 1)), xp.asarray(labels)


def train(rate, hidden, steps):
    """Gradient descent with momentum. Returns the accuracy on points that it has not seen."""
    rng = numpy.random.default_rng(0)
    shapes = [(2, hidden), (hidden,), (hidden,), ()]
    weights = [xp.asarray(rng.normal(0, scale, shape)) for scale, shape in zip((3, 1, 0.1, 0.1), shapes, strict=True)]
    velocities = [xp.zeros_like(weight) for weight in weights]

    def forward(points):
        features = xp.tanh(points @ weights[0] + weights[1])
        return features, 0.5 + 0.5 * xp.tanh((features @ weights[2] + weights[3]) / 2)

    points, labels = spirals(400, seed=1)
    for step in range(steps):
        features, predicted = forward(points)
        error = (predicted - labels) / len(labels)
        back = xp.outer(error, weights[2]) * (1 - features**2)
        for n, gradient in enumerate((points.T @ back, back.sum(0), features.T @ error, error.sum())):
            velocities[n] = 0.9 * velocities[n] - rate * gradient
            weights[n] = weights[n] + velocities[n]
        if step % 250 == 0:
            print(f"step {step}: mean error {float(abs(predicted - labels).mean()):.3f}", flush=True)
    points, labels = spirals(1000, seed=2)
    return float(((forward(points)[1] > 0.5) == labels).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--hidden", type=int, default=32)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    print(f"leased GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}, computing with {xp.__name__}")
    print(f"lr {options.lr}, hidden {options.hidden}: accuracy {train(options.lr, options.hidden, options.steps):.3f}")

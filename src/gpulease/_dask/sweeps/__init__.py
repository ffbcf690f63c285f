"""Optuna and Hydra, and the set-up that they share with `map`."""

"""Many calls of one function: `map`, Optuna and Hydra."""

"""A bar for the error of each run."""

from pathlib import Path

errors = {path.parent.name: float(path.read_text()) for path in sorted(Path("runs").glob("*/error.txt"))}
bars = [f"{name} {error:.4f} {'#' * round(50 * error / max(errors.values()))}\n" for name, error in errors.items()]
Path("runs/figure.txt").write_text("".join(bars))
print(*bars, sep="", end="")

"""What users wrap their work in: `task`, `resident` and `command`."""

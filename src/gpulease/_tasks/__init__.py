"""What users wrap their work in: `task` and `command`."""

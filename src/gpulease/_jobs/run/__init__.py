"""A run in the foreground: its folder, its journal, and resuming it."""

"""Sharing a host's GPUs with its other runs: the locks, and whose turn it is."""

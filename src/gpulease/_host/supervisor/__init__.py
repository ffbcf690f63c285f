"""Runs on a worker: it starts, reuses, watches and kills the processes of tasks."""

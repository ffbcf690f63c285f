"""On the PYTHONPATH of every task, so that any Python that it starts stays on its lease and within its share."""

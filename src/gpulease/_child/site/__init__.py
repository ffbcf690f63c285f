"""Put on the PYTHONPATH of tasks with a share, so that any Python they start applies the cap."""

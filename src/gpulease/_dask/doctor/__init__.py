"""Finding out why a framework does not see its GPU."""

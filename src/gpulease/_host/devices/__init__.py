"""Finding GPUs, reading their state, and showing or hiding them."""

"""Python tasks, and clusters of any size, on Dask distributed."""

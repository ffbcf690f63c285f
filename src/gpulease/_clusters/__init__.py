"""Ways to get a Dask cluster that has the plugins."""

"""The Dask plugins: a broker on the scheduler and an agent on each worker."""

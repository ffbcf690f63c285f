"""The only code that uses the private parts of Dask and dask-jobqueue."""

"""Who gets which GPU. Events in, decisions out: no I/O and no Dask."""

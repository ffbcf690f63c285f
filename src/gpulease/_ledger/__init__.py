"""Who gets which GPU. Events in, decisions out: no I/O, no clock and no Dask."""

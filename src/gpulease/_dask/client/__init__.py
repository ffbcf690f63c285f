"""Runs in the user's process: reaching a cluster, and asking it."""

from gpulease._dask.private.hooks import prepare_dask

prepare_dask()

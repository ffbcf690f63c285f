"""Runs on a worker: it offers the GPUs, and runs leased tasks."""

from gpulease._dask.private.hooks import prepare_dask

prepare_dask()

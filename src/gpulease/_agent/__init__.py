"""Runs on a worker: it offers the GPUs, and runs leased tasks."""

from gpulease._dask.hooks import prepare_dask

prepare_dask()

"""Runs on the scheduler: it holds tasks until the ledger grants them a lease."""

from gpulease._dask.private.hooks import prepare_dask

prepare_dask()

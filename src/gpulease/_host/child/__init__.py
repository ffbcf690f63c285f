"""Runs below a worker: template, keeper and runner. It never imports Dask."""

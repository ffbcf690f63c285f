"""Acting on the ledger's decisions, for any scheduler: Dask's, or that of one host."""

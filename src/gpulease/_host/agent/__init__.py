"""Running the leases that a broker grants to this host, for a Dask worker or for a local pool."""

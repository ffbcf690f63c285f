"""Where jobs run: this host, a Dask cluster, or Slurm."""

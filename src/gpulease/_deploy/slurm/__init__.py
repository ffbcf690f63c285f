"""Workers in Slurm jobs, on dask-jobqueue."""

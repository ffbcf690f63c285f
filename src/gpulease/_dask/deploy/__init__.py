"""Starting schedulers and workers, here and in Slurm jobs."""

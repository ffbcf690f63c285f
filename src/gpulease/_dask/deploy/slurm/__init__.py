"""Workers in Slurm jobs: those that are submitted for them, and the one that this process runs in."""

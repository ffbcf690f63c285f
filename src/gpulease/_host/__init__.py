"""What runs on one machine: its GPUs, its turns, and the processes of tasks. No Dask."""

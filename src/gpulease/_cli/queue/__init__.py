"""The commands of the lasting queue, and its processes."""

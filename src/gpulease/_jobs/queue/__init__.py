"""The lasting queue of one user on one host."""

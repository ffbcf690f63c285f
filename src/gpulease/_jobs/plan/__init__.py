"""Batches: the jobs of a list, a script or a sweep; running them in their order; and the journal of that."""

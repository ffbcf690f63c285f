"""Scripts. Each job is replaced by a call that records it, and bash runs the rest: the set-up."""

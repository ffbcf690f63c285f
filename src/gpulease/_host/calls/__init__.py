"""Which programs a shell command calls, and what their words say. Nothing here runs anything."""

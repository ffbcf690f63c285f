"""The code that jobs run: a record of its version, and snapshots of it."""

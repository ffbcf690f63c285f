"""The stored list of jobs, of a lasting queue or of a run. Quick to import, for the commands that use it."""

"""Running a file of commands, and the folder that records it."""

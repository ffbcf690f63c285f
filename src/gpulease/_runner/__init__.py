"""Starting, reusing, watching and killing the processes that tasks run in."""

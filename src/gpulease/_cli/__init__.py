"""The `gpulease` command."""

"""Checking, while jobs run side by side, that each gets what bash would have given it, and mending what does not."""

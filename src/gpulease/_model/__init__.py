"""The types that all processes share, and every message between them. No I/O, and no clock."""

"""`map` and `imap`."""

"""Workers on other machines, started through the user's own ssh."""

"""`gpulease exec`: one command, with the terminal, under a lease that needs no cluster."""

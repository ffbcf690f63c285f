"""What a call starts from: the state that its caller had at submission, and what a runner may keep besides."""

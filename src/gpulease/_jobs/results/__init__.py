"""What jobs have come to: the lines of their logs that matter, their table, and their summary."""

"""Shell commands as jobs: from a script or a submission to their results."""

"""Turning what happened into answers: advice, and the page that the dashboard and reports share."""

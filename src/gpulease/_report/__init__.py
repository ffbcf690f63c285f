"""Advice, tables, and the page that the dashboard and reports share."""

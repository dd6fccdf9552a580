"""Showing a result: `screen` for a terminal or a notebook, and `report` as an HTML page."""

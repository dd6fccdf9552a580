"""Running each snippet, and adding the results up to a step."""

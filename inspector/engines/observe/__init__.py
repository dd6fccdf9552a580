"""Observing real steps: a `with` block in `block.py`, or a whole script in `root.py`."""

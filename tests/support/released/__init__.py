"""Describing what Inspector offers and gives, to compare today's code with a release's records.

Only public names are used here, so that modules are free to move, and so that the same code can
describe the release. `__main__.py` makes the records. Never make or edit one again: if a test
fails, fix the code. Additions pass.
"""

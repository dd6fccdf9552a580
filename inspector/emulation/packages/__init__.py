"""Packages that only build or load on a machine with a GPU.

`flash_attn/` stands in for the commonest, and `missing` says what to do about the others.
"""

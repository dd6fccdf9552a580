"""Checking that a remedy keeps the results: a small copy of the job, with real values on the CPU.

`small_copy` makes the copy, `batches` pads and splits its inputs, `passes` runs it, and `comparing`
compares its gradients and buffers with and without each remedy.
"""

"""Memory that two libraries measured on real GPUs for their own benchmarks, beside ours."""

"""Each module writes its tables to results/. Run one with `python -m experiments.NAME`."""

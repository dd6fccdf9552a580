"""The search of `--shard auto`.

`probing` measures a few of the model's blocks, and `formulas` makes an estimate of every candidate
in the `space` from that. `search` runs the promising ones, and only what was run is shown.
"""

"""A stand-in for the `flash_attn` package, for a program that would fail without it.

`finder` decides which imports get it, and `in_transformers` which models. `operators` runs torch's
own copy of the attention kernels for `interface`, and the other modules are the package's helpers.
Importing this package does not import torch.
"""

from __future__ import annotations

from inspector.emulation.packages.flash_attn import finder, in_transformers


def install() -> None:
    finder.install()
    in_transformers.install()

"""Packages that only build or load on a machine with a GPU.

`flash_attn/` and `deepspeed` stand in for the commonest kernels, `megatron` spares nvcc, and
`missing` says what to do about the others. Importing this package does not import torch.
"""

from __future__ import annotations

from inspector.emulation.packages import deepspeed, flash_attn, megatron


def install_stand_ins() -> None:
    flash_attn.install()
    deepspeed.install()
    megatron.install()

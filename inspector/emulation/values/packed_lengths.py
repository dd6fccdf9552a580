"""Valid lengths for `pack_padded_sequence`, in the place of made-up ones that it would refuse."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from inspector.emulation.decisions import has_made_up_size
from inspector.torch_compat.calls import never_compiled
from inspector.torch_compat.dispatcher import Kernel, unobserved
from inspector.torch_compat.source_lines import current_line


@never_compiled
def pack(kernel: Kernel, keys: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """Each row then has the full length, which takes the most memory."""
    if lengths.is_cpu and lengths.dim() == 1 and has_made_up_size(current_line()):
        longest = padded.shape[batch_first]
        with unobserved():
            given = lengths.tolist()
            if given != sorted((min(max(each, 1), longest) for each in given), reverse=True):
                lengths = torch.full_like(lengths, longest)
    return kernel(keys, padded, lengths, batch_first)

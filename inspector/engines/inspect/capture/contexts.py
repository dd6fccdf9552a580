"""The `with` blocks that change what a call does, as source text."""

from __future__ import annotations

import torch

from inspector.runtime.attention import ATTENTION_BACKENDS, attention_backends
from inspector.torch_compat.dispatcher import attention_priority


def current_contexts(op: str, device: torch.device) -> tuple[str, ...]:
    contexts = []
    if torch.is_inference_mode_enabled():
        contexts.append("torch.inference_mode()")
    elif not torch.is_grad_enabled():
        contexts.append("torch.no_grad()")
    if torch.is_autocast_enabled(device.type):
        contexts.append(f"torch.autocast('{device.type}', {torch.get_autocast_dtype(device.type)})")
    if "attention" in op:
        enabled = attention_backends()
        # On CUDA the first that suits the call is taken, and a model may have set their order.
        if is_ordered := device.type == "cuda":
            enabled.sort(key=attention_priority().index)
        if is_ordered or len(enabled) < len(ATTENTION_BACKENDS):
            backends = ", ".join(f"torch.nn.attention.SDPBackend.{name}" for name in enabled)
            priority = ", set_priority=True" if is_ordered else ""
            contexts.append(f"torch.nn.attention.sdpa_kernel([{backends}]{priority})")
    return tuple(contexts)

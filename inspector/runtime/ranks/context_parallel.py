"""Splitting a target's sequence among ranks, with torch's own ring attention."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from inspector.results.errors import InspectorError
from inspector.runtime.interception.patches import attention_replaced
from inspector.runtime.tensors import dtype_name, find_tensors
from inspector.runtime.workloads.step import Step
from inspector.torch_compat import distributed
from inspector.torch_compat.calls import never_compiled

_REMEDY = "Leave cp out, or use `inspector watch` on a script that splits its sequence itself."


def sequence_length(step: Step) -> int:
    """The second dimension of the first input that has one, or 0."""
    inputs = find_tensors((step.args, step.kwargs))
    return next((each.shape[1] for each in inputs if each.dim() > 1), 0)


@contextlib.contextmanager
def sequence_split(step: Step, mesh: DeviceMesh) -> Iterator[Step]:
    """The step with this rank's tokens. Its forward and backward must run inside the block."""
    from torch.distributed.tensor.experimental import context_parallel

    length, ranks = sequence_length(step), mesh.size()
    if mesh.device_type != "cuda":
        raise InspectorError(
            "--shard cp uses torch's ring attention, which runs only on a GPU. Add --gpu NAME to "
            "emulate one, or --device cuda."
        )
    if not length:
        raise InspectorError(f"--shard cp found no input of (batch, tokens) to split. {_REMEDY}")
    if length % (2 * ranks):
        raise InspectorError(
            f"cp={ranks} cannot split {length} tokens, because each rank takes two equal pieces. "
            f"Give --seq a multiple of {2 * ranks}."
        )
    ring, plain = _RingAttention(length // ranks), F.scaled_dot_product_attention
    # It shrinks its buffers in place, which would leave each input with its whole storage.
    positions = torch.arange(length, device=mesh.device_type)
    with (
        context_parallel(
            mesh, buffers=[positions], buffer_seq_dims=[0], no_restore_buffers={positions}
        ),
        attention_replaced(ring.replacement(plain, F.scaled_dot_product_attention)),
        step.model.register_forward_hook(ring.check_use),
    ):
        args, kwargs = _cut((step.args, step.kwargs), length, positions)
        step = dataclasses.replace(step, args=args, kwargs=kwargs)
        yield step


def _cut(value: Any, length: int, positions: Tensor) -> Any:
    if isinstance(value, Tensor) and value.shape[1:2] == (length,):
        own = value.detach().index_select(1, positions.to(value.device))
        return own.requires_grad_(value.requires_grad)
    if isinstance(value, tuple | list):
        items = [_cut(each, length, positions) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: _cut(each, length, positions) for key, each in value.items()}
    return value


class _RingAttention:
    """Says why torch's ring attention cannot run a call, or that the model has made none."""

    def __init__(self, length: int) -> None:
        self._length, self._was_used = length, False

    def replacement(self, plain: Any, ring: Any) -> Any:
        @torch.compiler.assume_constant_result  # so that tracing it counts too
        def note_use(is_causal: bool) -> bool:
            if not (is_causal or self._was_used):
                distributed.stop_balancing_ring_attention()
            self._was_used = True
            return True

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Tensor | None = None,
            dropout_p: float = 0.0,
            is_causal: bool = False,
            **options: Any,
        ) -> Tensor:
            if key.shape[-2] != self._length:  # as over an image's patches, which are not split
                return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)
            if not torch.compiler.is_compiling():
                _check_call(query, key, value, attn_mask, dropout_p, is_causal, options)
            note_use(is_causal)
            return ring(query, key, value, attn_mask, dropout_p, is_causal, **options)

        return attend

    @never_compiled
    def check_use(self, *_: object) -> None:
        if not self._was_used:
            raise InspectorError(
                "--shard cp needs attention that calls F.scaled_dot_product_attention on the "
                "input's tokens, and this model made no such call. For an hf: model that has it, "
                f"add --set attn_implementation=sdpa. {_REMEDY}"
            )


def _check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    options: dict[str, Any],
) -> None:
    if mask is not None:
        raise InspectorError(
            "The model gives its attention a mask, as for a sliding window or for padding, and "
            f"torch's ring attention takes none. {_REMEDY}"
        )
    cuda = torch.backends.cuda
    if torch.is_autocast_enabled("cuda"):  # only the type and the sizes matter here
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (_like(each, dtype) for each in (query, key, value))
    has_groups = options.get("enable_gqa", False)
    call = cuda.SDPAParams(query, key, value, None, dropout, is_causal, has_groups)
    kernels = (
        cuda.can_use_flash_attention,
        cuda.can_use_efficient_attention,
        cuda.can_use_cudnn_attention,
    )
    if not any(can_use(call) for can_use in kernels):
        raise InspectorError(
            "Torch's ring attention needs a fused kernel, and this GPU has none for the model's "
            f"attention in {dtype_name(query.dtype)}. Try --dtype bfloat16. {_REMEDY}"
        )


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape[-1], dtype=dtype).expand(tensor.shape)

"""A kernel's time, estimated from its FLOPs and its bytes, at the GPU's peak rates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.emulation.calls import KernelCall, SparseParts
from inspector.emulation.catalogue import GpuSpec
from inspector.emulation.runtime import SharedState

_LAUNCH_SECONDS = 2e-6
_GATHERS = ("index", "index_select", "gather", "take")  # they read only what they return

_Flops = Callable[[dict[str, Any], Tensor], float]  # from the arguments and the first output


def _matmul(left: str) -> _Flops:
    return lambda a, out: 2 * out.numel() * a[left].shape[-1]


def _grouped_matmul(a: dict[str, Any], out: Tensor) -> float:
    """Between two matrices, the groups share the inner dimension out among them."""
    groups = out.shape[0] if a["self"].dim() == a["mat2"].dim() == 2 else 1
    return 2 * out.numel() * a["self"].shape[-1] / max(groups, 1)


def _convolution(weight: Tensor, image: Tensor) -> float:
    """`image` is the output, or the input of a transposed convolution."""
    return 2 * image.numel() * math.prod(weight.shape[1:])


def _convolution_backward(a: dict[str, Any], out: Tensor) -> float:
    image = a["input" if a["transposed"] else "grad_output"]
    return sum(a["output_mask"][:2]) * _convolution(a["weight"], image)


def _attention(matmuls: int) -> _Flops:
    def flops(a: dict[str, Any], out: Tensor) -> float:
        share = 0.5 if a.get("is_causal") else 1
        return 2 * matmuls * share * a["query"].numel() * a["key"].shape[-2]

    return flops


def _flash_attention(matmuls: int) -> _Flops:
    """Tokens come before heads. Packed sequences are taken to be as long as the longest."""

    def flops(a: dict[str, Any], out: Tensor) -> float:
        keys = a["max_k"] * (0.5 if a["is_causal"] and a["max_q"] > 1 else 1)
        if (left := a.get("window_size_left")) is not None and left >= 0:
            keys = min(keys, (left + 1) * (1 if a["is_causal"] else 2))
        return 2 * matmuls * a["query"].numel() * keys

    return flops


def _recurrence(passes: int) -> _Flops:
    return lambda a, out: (
        2 * passes * math.prod(a["input"].shape[:-1]) * sum(w.numel() for w in a["weight"])
    )


LEFT_MATRIX = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_int_mm"), "self"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), "mat1"),
    **dict.fromkeys(("baddbmm", "baddbmm_"), "batch1"),
}
_FLOPS: dict[str, _Flops] = {
    **{name: _matmul(left) for name, left in LEFT_MATRIX.items()},
    "_grouped_mm": _grouped_matmul,
    "convolution": lambda a, out: _convolution(a["weight"], a["input"] if a["transposed"] else out),
    "convolution_backward": _convolution_backward,
    "_flash_attention_forward": _flash_attention(2),
    "_flash_attention_backward": _flash_attention(5),
    "_cudnn_rnn": _recurrence(1),
    "_cudnn_rnn_backward": _recurrence(2),
    **{
        f"_scaled_dot_product_{kernel}_attention{suffix}": _attention(matmuls)
        for kernel in ("flash", "efficient", "cudnn")
        for suffix, matmuls in (("", 2), ("_backward", 5))  # backward computes the scores again
    },
}


def flops_of(call: KernelCall, outputs: list[Tensor]) -> float:
    """A kernel's FLOPs, or 0 for one without a formula, which is taken to be bound by memory."""
    formula = _FLOPS.get(call.operator.name)
    for each in call.arguments.values() if formula and outputs else ():
        if isinstance(each, SparseParts):
            return 2 * each.tensors[-1].numel() * outputs[0].shape[-1]
    return formula(call.arguments, outputs[0]) if formula and outputs else 0


def bytes_of(call: KernelCall, outputs: list[Tensor]) -> int:
    read = outputs if call.operator.name in _GATHERS else call.reads
    return sum(map(_distinct_bytes, (*read, *outputs)))


def _distinct_bytes(tensor: Tensor) -> int:
    if 0 not in (strides := tensor.stride()):
        return tensor.nbytes
    sizes = (size for size, step in zip(tensor.shape, strides, strict=True) if step)
    return math.prod(sizes) * tensor.element_size()


class EstimatedClock:
    """A clock that starts when it is first read, so that a program that never asks pays nothing.

    `csrc/fast_path.c` advances it too, by the same rules, for the kernels that it runs.
    """

    def __init__(self, gpu: GpuSpec, shared: SharedState) -> None:
        self._gpu, self._shared = gpu, shared
        shared.launch_seconds, shared.bytes_per_second = _LAUNCH_SECONDS, gpu.bytes_per_second
        shared.half_flops = gpu.half_flops

    def read(self) -> float:
        self._shared.is_clock_running = True
        return self._shared.seconds

    def advance(self, call: KernelCall, outputs: list[Tensor]) -> None:
        if not outputs:
            return
        seconds = bytes_of(call, outputs) / self._gpu.bytes_per_second
        if (
            call.operator.name == "copy_"
            and call.reads
            and outputs[0].is_cpu != call.reads[0].is_cpu
        ):
            # On another stream, it runs beside the kernels.
            is_waited_for = torch.cuda.current_stream() == torch.cuda.default_stream()
            seconds = outputs[0].nbytes / self._gpu.link_bytes_per_second if is_waited_for else 0
        if flops := flops_of(call, outputs):
            seconds = max(seconds, flops / self._flops_per_second(call))
        self._shared.seconds += _LAUNCH_SECONDS + seconds

    def _flops_per_second(self, call: KernelCall) -> int:
        if call.reads[0].element_size() < 4:
            return self._gpu.half_flops
        backends: Any = torch.backends
        is_cudnn = "conv" in call.operator.name or "cudnn" in call.operator.name
        settings = backends.cudnn.conv if is_cudnn else backends.cuda.matmul
        return (
            self._gpu.tf32_flops if settings.fp32_precision == "tf32" else self._gpu.float32_flops
        )

"""Transformer Engine's linear layers and norms, after its module/linear.py and its neighbours.

A layer keeps its own share of the sequence, and gathers it again in backward. The fused norm keeps
its input and its output, as the two would apart.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

_WORKSPACE_BYTES = 32 * 2**20 + 1024  # for cuBLAS, from Hopper on
_GROUPED_STREAMS = 4  # each with a workspace


@functools.cache
def _workspaces(count: int) -> list[Tensor]:
    return [torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda") for _ in range(count)]


@functools.cache
def _dummy(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda")


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """What autograd gets for a gradient that went into `main_grad`. One is kept for each shape."""
    dummy = _dummy(tuple(shape), dtype)
    return (dummy.zero_() if zero else dummy).detach()


def accumulate_wgrad(x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    torch.addmm(main_grad, grad.t(), x, out_dtype=main_grad.dtype, out=main_grad)


def _wgrad(x: Tensor, grad: Tensor, weight: Any, is_fused: bool) -> Tensor:
    if not is_fused:
        return grad.flatten(0, -2).t() @ x.flatten(0, -2)
    accumulate_wgrad(x, grad, weight.main_grad)
    weight.grad_added_to_main_grad = True
    return get_dummy_wgrad(weight.shape, weight.dtype)


def _gathered(x: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    return whole, dist.all_gather_single(whole, x.contiguous(), group, async_op)


def _summed(x: Tensor, layer: Linear, async_op: bool = False) -> tuple[Tensor, Any]:
    group = layer.tp_group
    if not layer.sequence_parallel:
        return x, dist.all_reduce(x, group=group, async_op=async_op)
    share = x.new_empty(len(x) // group.size(), *x.shape[1:])
    return share, dist.reduce_scatter_single(share, x, group=group, async_op=async_op)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        _workspaces(1)
        ctx.save_for_backward(x)
        ctx.layer, ctx.has_bias = layer, bias is not None
        if layer.split == "column" and layer.sequence_parallel:
            x, _ = _gathered(x, layer.tp_group)
        out = F.linear(x, weight, bias)
        return _summed(out, layer)[0] if layer.split == "row" else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,), layer, grad = ctx.saved_tensors, ctx.layer, grad.contiguous()
        gathering = summing = None
        if layer.split == "row" and layer.sequence_parallel:
            grad, _ = _gathered(grad, layer.tp_group)
        if layer.split == "column" and layer.sequence_parallel:
            x, gathering = _gathered(x, layer.tp_group, async_op=True)
        dgrad = partial = grad @ layer.weight
        if layer.split == "column":
            dgrad, summing = _summed(partial, layer, async_op=True)
        if gathering:
            gathering.wait()
        wgrad = _wgrad(x, grad, layer.weight, layer.fuse_wgrad_accumulation)
        bgrad = grad.flatten(0, -2).sum(0) if ctx.has_bias else None
        if summing:
            summing.wait()
        return dgrad, wgrad, bgrad, None


def _parameter(*shape: int, dtype: torch.dtype, **marks: Any) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros(shape, dtype=dtype, device="cuda"))
    vars(parameter).update(marks)
    return parameter


class Linear(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool,
        fuse_wgrad_accumulation: bool,
        tp_group: Any,
        tp_size: int,
        init_method: Callable[[Tensor], object],
        bias: bool,
        return_bias: bool,
        parallel_mode: str | None,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        super().__init__()
        self.split = parallel_mode if tp_size > 1 else None
        self.tp_group, self.tp_size = tp_group, tp_size
        self.sequence_parallel = sequence_parallel and tp_size > 1
        self.fuse_wgrad_accumulation, self.return_bias = fuse_wgrad_accumulation, return_bias
        is_row = parallel_mode == "row"
        rows = out_features // tp_size if parallel_mode == "column" else out_features
        columns = in_features // tp_size if is_row else in_features
        marks = {"tensor_model_parallel": True, "partition_dim": int(is_row), "partition_stride": 1}
        self.weight = _parameter(rows, columns, dtype=params_dtype, **marks)
        init_method(self.weight)
        marks = {"sequence_parallel": self.sequence_parallel} if is_row else marks
        self.bias = _parameter(rows, dtype=params_dtype, **marks) if bias else None

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        out = _Linear.apply(x, self.weight, None if self.return_bias else self.bias, self)
        return (out, self.bias) if self.return_bias else out


class LayerNormLinear(Linear):
    def __init__(self, in_features: int, *, eps: float, normalization: str, **options: Any) -> None:
        super().__init__(in_features, **options)
        norm = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}[normalization]
        self.norm = norm(in_features, eps, self.sequence_parallel, options["params_dtype"])

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return super().forward(self.norm.forward(x))


class RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float,
        sequence_parallel: bool,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        super().__init__()
        self.eps, self.marks = eps, {"sequence_parallel": sequence_parallel}
        self.weight = _parameter(hidden_size, dtype=params_dtype, **self.marks)
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.contiguous(), self.weight.shape, self.weight, self.eps)


class LayerNorm(RMSNorm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bias = _parameter(len(self.weight), dtype=self.weight.dtype, **self.marks)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.contiguous(), self.weight.shape, self.weight, self.bias, self.eps)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int], is_fused: bool, *weights: Tensor) -> Tensor:
        _workspaces(_GROUPED_STREAMS)
        ctx.save_for_backward(x)
        ctx.sizes, ctx.is_fused, ctx.weights = sizes, is_fused, weights
        out = x.new_empty(len(x), len(weights[0]))
        for rows, weight, result in zip(x.split(sizes), weights, out.split(sizes), strict=True):
            torch.mm(rows, weight.t(), out=result)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        dgrad, wgrads = torch.empty_like(x), []
        parts = (each.split(ctx.sizes) for each in (x, grad.contiguous(), dgrad))
        for rows, rows_grad, result, weight in zip(*parts, ctx.weights, strict=True):
            torch.mm(rows_grad, weight, out=result)
            wgrads.append(_wgrad(rows, rows_grad, weight, ctx.is_fused))
        return dgrad, None, None, *wgrads


class GroupedLinear(nn.Module):
    """The experts' weights, without biases. Megatron itself splits them among ranks."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        fuse_wgrad_accumulation: bool,
        init_method: Callable[[Tensor], object],
        bias: bool,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        super().__init__()
        if bias:
            raise NotImplementedError("The stand-in for GroupedLinear has no biases.")
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        for index in range(num_gemms):
            weight = _parameter(out_features, in_features, dtype=params_dtype)
            init_method(weight)
            self.register_parameter(f"weight{index}", weight)

    def forward(self, x: Tensor, sizes: list[int], is_first_microbatch: bool | None = None) -> Any:
        return _GroupedLinear.apply(x, sizes, self.fuse_wgrad_accumulation, *self.parameters())

"""The operators of the catalogue, each with small operands by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Operator(NamedTuple):
    name: str
    operands: dict[str, Tensor]
    call: Callable[..., Any]
    in_place: Callable[..., Any] | None
    constants: tuple[str, ...]  # floating-point operands that can have no gradient


def operators() -> list[Operator]:
    found: list[Operator] = []

    def add(
        name: str,
        call: Callable[..., Any],
        in_place: Callable[..., Any] | None = None,
        constants: tuple[str, ...] = (),
        **operands: Tensor,
    ) -> None:
        found.append(Operator(name, operands, call, in_place, constants))

    def method(name: str, *options: Any, **operands: Tensor) -> None:
        """`options` follow the operands."""

        def calling(attribute: str) -> Callable[..., Any]:
            return lambda first, *rest: getattr(first, attribute)(*rest, *options)

        in_place = calling(f"{name}_") if hasattr(Tensor, f"{name}_") else None
        add(name, calling(name), in_place, **operands)

    def layer(name: str, *options: Any, in_place: bool = False, **operands: Tensor) -> None:
        function = getattr(F, name)
        writing = (lambda *xs: function(*xs, *options, inplace=True)) if in_place else None
        add(name, lambda *xs: function(*xs, *options), writing, **operands)

    torch.manual_seed(0)
    for group in (_tensor_methods, _layers, _losses):
        group(add, method, layer)
    return found


def _values(*shape: int) -> Tensor:
    """In the domain of all these operators."""
    return 0.1 + 0.8 * torch.rand(shape)


def _indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape)


def _tensor_methods(add: Any, method: Any, layer: Any) -> None:
    x, y, z = (_values(16, 32) for _ in range(3))
    square, row, column = _values(32, 32), _values(32), _values(16)
    batch1, batch2 = _values(4, 16, 32), _values(4, 32, 32)
    index, rows, mask = _indices(16, 16, 32), _indices(16, 16), torch.rand(16, 32) < 0.5

    method("addbmm", input=x, batch1=batch1, batch2=batch2)
    method("addcdiv", input=x, tensor1=y, tensor2=z)
    method("addcmul", input=x, tensor1=y, tensor2=z)
    method("addmm", input=x, mat1=y, mat2=square)
    method("addmv", input=column, mat=x, vec=row)
    method("addr", input=x, vec1=column, vec2=row)
    method("baddbmm", input=_values(4, 16, 32), batch1=batch1, batch2=batch2)
    method("bmm", input=batch1, mat2=batch2)
    method("cross", 1, input=_values(16, 3), other=_values(16, 3))
    method("dot", input=row, other=_values(32))
    method("ger", input=column, vec2=row)
    method("matmul", input=batch1, other=square)
    method("mm", input=x, mat2=square)
    method("mv", input=x, vec=row)
    for name in "add sub mul div fmod remainder pow atan2 maximum minimum hypot xlogy".split():
        method(name, input=x, other=y)
    method("lerp", input=x, end=y, weight=z)
    for (
        name
    ) in "abs cos erf exp expm1 log log1p neg reciprocal rsqrt sigmoid sin sqrt tanh".split():
        method(name, input=x)
    for name in "amax cumprod cumsum logsumexp max mean prod sort std sum var".split():
        method(name, 1, input=x)
    method("clamp", 0.3, 0.7, input=x)
    method("masked_fill", 0.0, input=x, mask=mask)
    method("norm", 2, 1, input=x)
    method("topk", 4, input=x)
    for name, operands in {
        "index_add": {"index": rows, "source": y},
        "index_copy": {"index": torch.randperm(16), "source": y},
        "scatter": {"index": index, "src": y},
        "scatter_add": {"index": index, "src": y},
        "gather": {"index": index},
        "index_select": {"index": rows},
    }.items():
        forms = [getattr(Tensor, each, None) for each in (name, f"{name}_")]
        along_rows = [form and (lambda x, *rest, form=form: form(x, 0, *rest)) for form in forms]
        add(name, *along_rows, input=x, **operands)
    add("cat", lambda *xs: torch.cat(xs), first=x, second=y)
    add("where", torch.where, condition=mask, input=x, other=y)
    add("fft.rfft", lambda x: torch.view_as_real(torch.fft.rfft(x)), input=x)


def _layers(add: Any, method: Any, layer: Any) -> None:
    x, gain, shift = _values(16, 32) - 0.5, _values(16), _values(16)
    images = {n: _values(2, 16, *[8] * n) for n in (1, 2, 3)}
    image = images[2]

    for (
        name
    ) in "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu".split():
        layer(name, in_place=True, input=x)
    for name in "gelu glu hardshrink logsigmoid normalize softplus softshrink softsign".split():
        layer(name, input=x)
    layer("softmax", 1, input=x)
    layer("log_softmax", 1, input=x)
    layer("prelu", input=image - 0.5, weight=gain)
    for name in ("dropout", "dropout2d", "alpha_dropout"):
        layer(name, 0.5, True, in_place=True, input=image)
    layer("linear", input=x, weight=_values(16, 32), bias=shift)
    layer("bilinear", input1=x, input2=_values(16, 32), weight=_values(16, 32, 32))
    layer("embedding", input=_indices(16, 32), weight=x)
    layer("embedding_bag", input=_indices(16, 16, 4), weight=x)
    for n, data in images.items():
        layer(f"conv{n}d", input=data, weight=_values(16, 16, *[3] * n), bias=shift)
        layer(f"avg_pool{n}d", 2, input=data)
        layer(f"max_pool{n}d", 2, input=data)
    kernel = _values(16, 16, 3, 3)
    layer("conv_transpose2d", input=image, weight=kernel, bias=shift)
    if torch.backends.nnpack.is_available():
        nnpack = torch._nnpack_spatial_convolution
        add(
            "nnpack_convolution", lambda *xs: nnpack(*xs, 1), input=image, weight=kernel, bias=shift
        )
    layer("adaptive_avg_pool2d", 3, input=image)
    layer("adaptive_max_pool2d", 3, input=image)
    layer("grid_sample", "bilinear", "zeros", False, input=image, grid=_values(2, 8, 8, 2))
    layer("pixel_shuffle", 2, input=image)
    layer("unfold", 3, input=image)
    for mode in ("nearest", "bilinear"):
        add(f"interpolate ({mode})", lambda x, m=mode: F.interpolate(x, 16, mode=m), input=image)
    for mode in ("constant", "reflect", "replicate"):
        add(f"pad ({mode})", lambda x, m=mode: F.pad(x, (1, 1, 1, 1), m), input=image)

    affine = {"input": image, "weight": gain, "bias": shift}
    for mode in ("train", "eval"):
        add(
            f"batch_norm ({mode})",
            lambda x, w, b, mean, var, m=mode: F.batch_norm(x, mean, var, w, b, m == "train"),
            constants=("running_mean", "running_var"),
            **affine,
            running_mean=_values(16),
            running_var=_values(16),
        )
    add("group_norm", lambda x, w, b: F.group_norm(x, 8, w, b), **affine)
    add("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), **affine)
    last = {"input": x, "weight": _values(32)}
    add("layer_norm", lambda x, w, b: F.layer_norm(x, (32,), w, b), **last, bias=_values(32))
    add("rms_norm", lambda x, w: F.rms_norm(x, (32,), w), **last)
    heads = {name: _values(2, 2, 16, 8) for name in ("query", "key", "value")}
    layer("scaled_dot_product_attention", **heads)
    layer("cosine_similarity", x1=x, x2=_values(16, 32))


def _losses(add: Any, method: Any, layer: Any) -> None:
    x, y = _values(16, 32), _values(16, 32)
    for name in (
        "binary_cross_entropy binary_cross_entropy_with_logits huber_loss l1_loss mse_loss "
        "poisson_nll_loss smooth_l1_loss"
    ).split():
        layer(name, input=x, target=y)
    add("kl_div", lambda *xs: F.kl_div(*xs, reduction="batchmean"), input=x, target=y)
    for name in ("cross_entropy", "nll_loss", "multi_margin_loss"):
        layer(name, input=x, target=_indices(32, 16))
    layer("triplet_margin_loss", anchor=x, positive=y, negative=_values(16, 32))

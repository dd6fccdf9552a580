"""Telling whether a module treats each token by itself, from the operators that it runs.

It runs on a prime number of tokens, so that their dimension can be followed by its size. No values
are compared, which an emulated GPU would not have.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from inspector.torch_compat.dispatcher import operator_may_write, watching_kernels
from inspector.torch_compat.tensors import tensors_in, version_of

_COUNTS = (11, 13)  # with two, a module that computes with its number of tokens shows it
_RESHAPING = "view _unsafe_view reshape unsqueeze squeeze expand"
_ELEMENTWISE = """alias detach clone _to_copy copy_ empty_like zeros_like ones_like native_dropout
    bernoulli_ bernoulli gelu silu mish softplus leaky_relu hardswish hardtanh elu where"""
# These sum over the last dimension of the operand at this position.
_MATMULS = {"mm": 0, "addmm": 1, "bmm": 0, "linear": 0, "gemm_4bit": 0, "gemv_4bit": 0}
_NORMS = "native_layer_norm _fused_rms_norm rms_norm"
# These work along the dimensions at this position, with this default.
_ALONG: dict[str, tuple[int, int | None]] = {}
_ALONG |= dict.fromkeys("sum mean var var_mean std amax amin logsumexp".split(), (1, None))
_ALONG |= dict.fromkeys("_softmax _log_softmax slice select cat unbind".split(), (1, 0))
_ALONG |= {"split": (2, 0), "split_with_sizes": (2, 0), "glu": (1, -1)}
_ALONG |= {"linalg_vector_norm": (2, None)}


class Tokenwise(NamedTuple):
    width: int  # of its output
    dtype: torch.dtype
    is_random: bool


class _MixesTokensError(Exception):
    pass


def probe(forward: Callable[[Tensor], Any], like: Tensor) -> Tokenwise | None:
    """Describe a forward's result, if all its operators keep tokens apart. It changes nothing."""
    if like.dim() < 2 or not like.is_floating_point():
        return None
    kind, traces = like.device.type, [_Trace(count) for count in _COUNTS]
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng([like.device] if like.is_cuda else []),
            # A cast that is cached without a gradient would be used by the real call.
            torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False),
        ):
            results = [trace.run(forward, like) for trace in traces]
    except Exception:  # the real call raises it again, if it is not about the sample's size
        return None
    if traces[0].numbers != traces[1].numbers or results[0] != results[1]:
        return None
    return results[0]


class _Trace:
    def __init__(self, count: int) -> None:
        self._count, self._is_random = count, False
        self._made = WeakIdKeyDictionary()  # by storage: whether it depends on the tokens
        self.numbers: list[tuple[str, list[Any]]] = []  # the scalars and sizes that it uses

    def run(self, forward: Callable[[Tensor], Any], like: Tensor) -> Tokenwise:
        shape = (*[1] * (like.dim() - 2), self._count)
        sample = like.new_zeros(*shape, like.shape[-1])
        self._made[sample.untyped_storage()] = True
        with watching_kernels(self._watch):
            result = forward(sample)
        version = version_of(sample)
        if type(result) is not Tensor or result.shape[:-1] != shape or version:
            raise _MixesTokensError
        return Tokenwise(result.shape[-1], result.dtype, self._is_random)

    def _has_tokens(self, tensor: Tensor) -> bool:
        return bool(self._made.get(tensor.untyped_storage()))

    def _position(self, tensor: Tensor) -> int:
        """The tokens' dimension. Only dimensions of size 1 may come before it."""
        position = next((i for i, size in enumerate(tensor.shape) if size != 1), None)
        if position is None or tensor.shape[position] != self._count:
            raise _MixesTokensError
        return position

    def _watch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, operands = op.__name__.partition(".")[0], list(tensors_in([args, kwargs]))
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        self._is_random |= is_random
        has_tokens = any(map(self._has_tokens, operands))
        if operator_may_write(op):
            written = tensors_in(kwargs["out"]) if "out" in kwargs else operands[:1]
            if any(each.untyped_storage() not in self._made for each in written):
                raise _MixesTokensError  # it keeps state
        if has_tokens:
            self._check(op, name, args, operands)
        elif is_random:
            raise _MixesTokensError  # each slice would get another draw
        if name not in _RESHAPING.split():
            self.numbers.append((name, [arg for arg in args if isinstance(arg, int | float)]))
        result = op(*args, **kwargs)
        old = {id(each.untyped_storage()) for each in operands}
        for output in tensors_in(result):
            if has_tokens and output.numel():
                self._position(output)
            if has_tokens or id(output.untyped_storage()) not in old:
                self._made[output.untyped_storage()] = has_tokens
        return result

    def _check(self, op: Any, name: str, args: tuple[Any, ...], operands: list[Tensor]) -> None:
        own = [each for each in operands if self._has_tokens(each)]
        others = [each for each in operands if not self._has_tokens(each)]
        behind = {each.dim() - 1 - self._position(each) for each in own}  # dimensions after it
        if name in _MATMULS:
            is_apart = len(own) == 1 and own[0] is args[_MATMULS[name]] and 0 not in behind
        elif name in _NORMS.split():
            is_apart = len(own) == 1 and own[0] is args[0] and len(args[1]) <= min(behind)
        elif name in _ALONG:
            place, default = _ALONG[name]
            along = args[place] if len(args) > place else default
            dims = [along] if isinstance(along, int) else along or [0]
            is_apart = all(dim % each.dim() > self._position(each) for dim in dims for each in own)
        else:
            is_apart = len(behind) == 1 and (
                torch.Tag.pointwise in op.tags or name in f"{_RESHAPING} {_ELEMENTWISE}".split()
            )
        self.numbers.append((name, [each.shape for each in others]))  # a table of positions grows
        if not is_apart:
            raise _MixesTokensError

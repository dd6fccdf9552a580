"""The calls whose workspace on a real GPU can differ from the emulated one, and by how much."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.backends import cudnn

from inspector.emulation import emulated_gpu
from inspector.emulation.calls import KernelCall, Operator, SparseParts, is_dense
from inspector.results.notices import Notice, notice
from inspector.torch_compat.dispatcher import unobserved
from inspector.torch_compat.tensors import tensors_in

_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")
_FIXED_BYTES = 32 * 2**20  # for what does not grow with the operands
_MAX_CTC_STATES = 2 * 256 + 1  # cuDNN takes targets of up to 256 labels

Code = Literal["missing_workspace", "estimated_rnn_reserve", "cudnn_benchmark"]

_is_search_skipped = False


class CallKind(NamedTuple):
    code: Code
    name: str  # as users know the call


class CallSite(NamedTuple):
    line: str  # of the first call
    missing_bytes: int  # in the largest one


class Workspaces:
    def __init__(self) -> None:
        self.sites: dict[CallKind, CallSite] = {}

    def add(self, kind: CallKind, site: CallSite) -> None:
        first = self.sites.get(kind, site)
        self.sites[kind] = CallSite(first.line, max(first.missing_bytes, site.missing_bytes))

    def notices(self) -> list[Notice]:
        notices = []
        if calls := self._calls("missing_workspace"):
            # A workspace lasts for one call, so they do not add up.
            most = max(site.missing_bytes for site in self.sites.values())
            notices.append(notice("missing_workspace", calls=calls, missing_bytes=most))
        if calls := self._calls("estimated_rnn_reserve"):
            notices.append(notice("estimated_rnn_reserve", calls=calls))
        if self._calls("cudnn_benchmark"):
            notices.append(notice("cudnn_benchmark"))
        return notices

    def _calls(self, code: Code) -> str:
        return ", ".join(
            f"{kind.name} (first at {Path(site.line).name})"
            for kind, site in self.sites.items()
            if kind.code == code
        )


@contextlib.contextmanager
def cudnn_search_skipped() -> Iterator[None]:
    """Switch `cudnn.benchmark` off on an emulated GPU, where its search ends at the first plan.

    The search takes as much as is free, so that is no measure of what a job needs.
    """
    global _is_search_skipped
    if not (emulated_gpu() and cudnn.benchmark):
        yield
        return
    try:
        cudnn.benchmark, _is_search_skipped = False, True
        yield
    finally:
        cudnn.benchmark, _is_search_skipped = True, False


def doubt_about(
    call: KernelCall, outputs: Sequence[Tensor], is_unsized: bool
) -> tuple[CallKind, int] | None:
    """Why a finished call's workspace is not sure, if it is not, and the bytes that it may lack."""
    name = call.operator.name
    if not is_unsized:
        is_searched = name == "convolution" and (_is_search_skipped or cudnn.benchmark)
        return (CallKind("cudnn_benchmark", name), 0) if is_searched else None
    if name.startswith("_cudnn_rnn"):
        return CallKind("estimated_rnn_reserve", _RNN_MODES[call.arguments["mode"]]), 0
    return CallKind("missing_workspace", _users_name(call)), _most_bytes(call, outputs)


def doubt_about_sparse(operator: Operator, values: list[Any]) -> tuple[CallKind, int]:
    """The same for a sparse kernel that was not run, from its arguments and its result."""
    with unobserved():
        parts = [each if is_dense(each) else SparseParts.of(each) for each in tensors_in(values)]
    name = "mm" if "matmul" in operator.name else operator.name
    nbytes = sum(each.nbytes for each in tensors_in(parts))
    return CallKind("missing_workspace", f"sparse {name}"), _FIXED_BYTES + 6 * nbytes


def _users_name(call: KernelCall) -> str:
    """The name by which users know a call, which is the same for its backward."""
    name, arguments = call.operator.name.removesuffix("_backward"), call.arguments
    if name == "convolution":
        kind = "conv_transpose" if arguments["transposed"] else "conv"
        return f"{kind}{arguments['weight'].dim() - 2}d"
    if "attention" in name:
        return "scaled_dot_product_attention"
    return name.lstrip("_").removeprefix("cudnn_").removesuffix("_ex")


def _most_bytes(call: KernelCall, outputs: Sequence[Tensor]) -> int:
    """An allowance for a call's workspace, as copies of all that it reads and writes."""
    name, operands = call.operator.name, call.reads
    nbytes = sum(each.nbytes for each in (*operands, *outputs))
    if "convolution" in name:
        # One copy in another layout. Torch does without a larger workspace when room is short.
        return _FIXED_BYTES + nbytes
    if "attention" in name:  # gradients are summed in float32, for each head of the queries
        return _FIXED_BYTES + 2 * nbytes
    if "ctc_loss" in name:  # a table in float32 for each direction
        frames, batch, _ = operands[0].shape
        return _FIXED_BYTES + nbytes + 2 * 4 * frames * batch * _MAX_CTC_STATES
    if "fft" in name and all(_is_smooth(operands[0].size(d)) for d in call.arguments["dim"]):
        return _FIXED_BYTES + nbytes
    # Other lengths are padded by up to four times. A decomposition keeps a few matrices.
    return _FIXED_BYTES + 6 * nbytes


def _is_smooth(length: int) -> bool:
    """Whether cuFFT has kernels for all the prime factors of a length."""
    for prime in (2, 3, 5, 7):
        while length > 1 and length % prime == 0:
            length //= prime
    return length <= 1

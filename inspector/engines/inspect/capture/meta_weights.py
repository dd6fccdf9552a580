"""Running a model that is on `meta` as if it were on a real device.

Its weights become fake tensors that claim that device. Whatever no weight has touched stays real,
because models take other branches when their token ids or masks are fake.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from inspector.engines.inspect.capture.registry import Registry
from inspector.results.errors import InspectorError
from inspector.results.graph import Target
from inspector.runtime.interception.arguments import Arguments
from inspector.runtime.tensors import layout_of
from inspector.torch_compat.source_lines import current_line
from inspector.torch_compat.tensors import (
    base_of,
    fake_tensor_maker,
    is_fake,
    is_missing_values_error,
    tensors_in,
)

_NEEDS_VALUES = frozenset(
    (
        "item __bool__ __int__ __float__ __complex__ __index__ __array__ __contains__ tolist "
        "numpy is_nonzero equal allclose nonzero argwhere unique unique_consecutive "
        "masked_select bincount"
    ).split()
)


class MissingValuesError(Exception):
    """A call read values that a model on `meta` does not have."""


def needs_real_weights(what: str) -> InspectorError:
    return InspectorError(
        f"{what}, at {current_line()}, cannot be measured on 'meta'. Inspect the model with real "
        "weights, using fewer layers if it does not fit."
    )


def _refuse_unless_dense(tensors: list[Tensor]) -> None:
    """Refuse a sparse tensor, sized by its values, and a subclass, which hides fake parts."""
    for tensor in tensors:
        if (kind := layout_of(tensor).kind) not in ("dense", "special"):
            raise needs_real_weights(f"A {kind} tensor")


class _Phantom(torch.autograd.Function):
    """Makes a result depend on its operands. The recording's backward never runs."""

    @staticmethod
    def forward(ctx: Any, make_result: Callable[[], Tensor], *operands: Tensor) -> Tensor:
        return make_result()


class MetaWeights:
    def __init__(self, device: torch.device, registry: Registry) -> None:
        self._device = device
        self._registry = registry
        self._make_fake = fake_tensor_maker(device)
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._invented: set[int] = set()  # real storages whose values are not the model's
        self.computes_indices = False
        self._results: dict[object, Tensor] = {}
        self.stand_ins: dict[int, Tensor] = {}  # real tensors for fake ones, while a region replays

    def twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return self.stand_ins.get(id(tensor), tensor)
        if id(tensor) not in self._twins:
            self._twins[id(tensor)] = (tensor, self._make_twin(tensor))
        return self.twin(self._twins[id(tensor)][1])

    def _make_twin(self, meta: Tensor) -> Tensor:
        if isinstance(meta, torch.nn.Parameter) or meta.is_floating_point() or meta.is_complex():
            return self._make_fake(meta)
        return self._zeros(meta)  # a valid index into anything

    def _zeros(self, like: Tensor) -> Tensor:
        layout = layout_of(like)
        zeros = torch.zeros(layout.span, dtype=like.dtype, device=self._device)
        return zeros.as_strided(layout.shape, layout.stride).detach()

    def substitute(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.twin(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.substitute, value))
        if type(value) is dict:
            return {key: self.substitute(item) for key, item in value.items()}
        if isinstance(value, torch.device) and value.type == "meta":
            return self._device
        return value

    def note_invented(self, storages: tuple[int, ...]) -> None:
        self._invented.update(storages)

    def lacks_values(self, tensor: Tensor) -> bool:
        return is_fake(tensor) or not self._invented.isdisjoint(
            self._registry.storages(tensor, "input")
        )

    def watched(self, func: Callable[..., Any], target: Target) -> Callable[..., Any]:
        """`func`, made to track which values are unknown, and to refuse to read those."""
        return lambda *args, **kwargs: self._call(func, target, args, kwargs)

    def _call(
        self,
        func: Callable[..., Any],
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if target.op.startswith("new_") and target.form == "method":
            # These use only their operand's dtype and device.
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return func(like, *args[1:], **kwargs)
        operands = tensors_in((args, kwargs))
        unknown = [tensor for tensor in operands if self.lacks_values(tensor)]
        if not unknown:
            return func(*args, **kwargs)

        fakes = list(filter(is_fake, unknown))
        self.computes_indices |= any(fake.dtype in (torch.int64, torch.int32) for fake in fakes)
        if self._reads(target, operands, unknown):
            raise MissingValuesError
        _refuse_unless_dense(operands)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            custom = target.form == "object" or target.path.startswith("torch.ops.")
            if custom or not fakes or is_missing_values_error(error):
                raise
            result = self._without_fake_kernel(func, target, args, kwargs)
        _refuse_unless_dense(tensors_in(result))
        converts = target.op in ("to", "type_as")
        for output in tensors_in(operands[0] if target.op == "setitem" else result):
            # A conversion that returns its operand has not learned anything unknown.
            unchanged = converts and any(output is operand for operand in operands)
            if not (is_fake(output) or unchanged):
                self.note_invented(self._registry.storages(output, "activation"))
        return result

    def _without_fake_kernel(
        self,
        func: Callable[..., Any],
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        """Ask the real kernel what a call returns, since some fake ones accept less."""
        arguments = Arguments(args, kwargs)
        layouts = tuple(map(layout_of, arguments.tensors))
        key = (target, arguments.positional, arguments.keywords, layouts)
        if key not in self._results:
            fakes = filter(is_fake, arguments.tensors)
            self.stand_ins = {id(fake): self._zeros(fake) for fake in fakes}
            try:
                real_args, real_kwargs = self.substitute((args, kwargs))
                with torch.no_grad():
                    result = func(*real_args, **real_kwargs)
            finally:
                self.stand_ins = {}
            if not isinstance(result, Tensor) or base_of(result) is not None:
                raise RuntimeError(f"{target.op} cannot run without real weights")
            self._results[key] = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device="meta"
            )
        like = self._results[key]
        return _Phantom.apply(
            lambda: self._make_fake(like.new_empty_strided(like.shape, like.stride())),
            *arguments.tensors,
        )

    @staticmethod
    def _reads(target: Target, operands: list[Tensor], unknown: list[Tensor]) -> bool:
        if target.op == "getitem":
            return any(t.dtype is torch.bool and t is not operands[0] for t in unknown)
        name = target.path.rpartition(".")[2]
        return name in _NEEDS_VALUES or (target.op == "where" and len(operands) == 1)

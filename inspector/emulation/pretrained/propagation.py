"""Loading and converting a model without computing anything, since it may go to the GPU next."""

from __future__ import annotations

import contextvars
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from inspector.emulation.calls import KernelCall, Operator, is_dense, results_of
from inspector.emulation.pretrained import placeholders
from inspector.emulation.pretrained.placeholders import pages_in, pages_of
from inspector.torch_compat.dispatcher import TorchDispatchMode, unobserved
from inspector.torch_compat.tensors import overrides_off, tensors_in

DEPTH = contextvars.ContextVar("depth", default=0)  # how many of these modes are open
_COMPOSITES = {
    getattr(packet, overload)
    for packet in (torch.ops.aten.to, torch.ops.aten.contiguous)
    for overload in packet.overloads()
}
_WITHOUT_VALUES = {
    getattr(torch.ops.aten, name).default
    for name in "empty_like zeros_like ones_like new_empty new_zeros new_ones is_pinned".split()
}
_ROOM = {getattr(torch.ops.aten, name).default for name in ("empty_like", "new_empty", "new_zeros")}
_NEW = (torch.ops.aten.empty.memory_format, torch.ops.aten.zeros.default)


class Propagation(TorchDispatchMode):
    """What the CPU would compute from a placeholder is another, and nothing is written to one."""

    def __init__(self, *, weights_above: int | None = None) -> None:
        """A new, empty tensor of floats is a placeholder too, above so many bytes."""
        super().__init__()
        self._weights_above = weights_above

    def __enter__(self) -> Propagation:
        DEPTH.set(DEPTH.get() + 1)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        DEPTH.set(DEPTH.get() - 1)
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._weights_above and func in _NEW:
            room = _room(func, args, kwargs, self._weights_above)
            if room is not NotImplemented:
                return room
        if not pages_in(tensors_in([args, kwargs])):
            return func(*args, **kwargs)
        with self:  # under inference_mode, `to` and `contiguous` arrive whole
            result = func.decompose(*args, **kwargs) if func in _COMPOSITES else NotImplemented
        if result is NotImplemented:
            with overrides_off():
                result = self._deferred(func, args, kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _deferred(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call on placeholders, or NotImplemented if it has to run as it is."""
        if func is torch.ops.aten._to_copy.default and not _stays_on_cpu(kwargs):
            return _moved(args[0], kwargs)
        if func in _ROOM:  # for a copy, or for a shard with padding
            return _room(func, args, kwargs, placeholders.SMALL_BYTES)
        if func is torch.ops.aten.copy_.default and _changes_nothing(*args[:2]):
            return args[0]
        if not computes_on_cpu(func, args, kwargs):
            return NotImplemented
        sources = pages_in(tensors_in([args, kwargs]))
        writes = KernelCall(Operator(func), args, kwargs).writes
        if len(writes) == 1 and (pages := pages_of(writes[0])):
            pages.defer(step_of(func, args, kwargs, pages), sources)
            return writes[0]
        result = NotImplemented if writes else _on_meta(func, args, kwargs)
        if result is NotImplemented:
            # Resizing an embedding reads its covariance, only to add noise of 1e-9 to new rows.
            if writes or not self._weights_above:
                make_ready(sources, writes)
            return NotImplemented
        is_blank, results = any(each.is_blank for each in sources), list(results_of(result))
        for position, each in enumerate(results):
            if isinstance(each, Tensor):
                results[position] = made = placeholders.like(each, is_blank=is_blank)
                if not is_blank and (pages := pages_of(made)):
                    step = step_of(func, args, kwargs, pages, _View.of(made), position)
                    pages.defer(step, sources)
        return type(result)(results) if type(result) in (tuple, list) else results[0]


def _room(func: Any, args: Any, kwargs: dict[str, Any], above: int) -> Any:
    """A placeholder with true zeros for a new tensor, if it is a large one of floats on the CPU."""
    if not _stays_on_cpu(kwargs) or kwargs.get("pin_memory"):
        return NotImplemented
    empty = _on_meta(func, args, kwargs | {"device": "meta"})
    is_floats = empty is not NotImplemented and is_dense(empty) and empty.is_floating_point()
    if not is_floats or empty.nbytes <= above:
        return NotImplemented
    return placeholders.like(empty, is_blank=False)


def _changes_nothing(target: Tensor, source: Tensor) -> bool:
    """Whether blank weights go to plain memory that is zeros, which takes no RAM until written."""
    pages = pages_of(source)
    if not (pages and pages.is_blank and target.is_cpu and target.shape == source.shape):
        return False
    is_plain = type(target) in (Tensor, Parameter) and is_dense(target) and not pages_of(target)
    return is_plain and target.element_size() > 1 and not target.count_nonzero()


def computes_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operator reads or writes its operands' values on the CPU."""
    if func is torch.ops.aten.to.dtype or func is torch.ops.aten.contiguous.default:
        return True  # they count as views, because they may return their operand
    if func.is_view or torch.Tag.inplace_view in func.tags or func in _WITHOUT_VALUES:
        return False
    return _stays_on_cpu(kwargs) and all(each.is_cpu for each in tensors_in([args, kwargs]))


def make_ready(operands: list[placeholders.Pages], writes: list[Tensor]) -> None:
    """Prepare for an operator that really runs."""
    for pages in operands:
        pages.fill()
    for pages in pages_in(writes):
        pages.fill_readers()


class _View(NamedTuple):
    """A tensor in the storage that a step fills. The tensor itself would keep that alive."""

    dtype: torch.dtype
    layout: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _View:
        return cls(tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


def step_of(
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    target: placeholders.Pages,
    output: _View | None = None,
    position: int = 0,
    *,
    is_random: bool = False,
) -> functools.partial[None]:
    """The call, to run later. Its result at `position` goes to `output`, unless it is in place."""

    def kept(tensor: Tensor) -> Tensor | _View:
        if (pages := pages_of(tensor)) is target:
            return _View.of(tensor)
        with unobserved():  # a parameter may get other data
            return (
                _View.of(tensor).over(tensor.untyped_storage())
                if pages
                else tensor.detach().clone()
            )

    seed = None
    if is_random or Operator(func).is_random:
        with unobserved():
            seed = int(torch.randint(2**62, (), device="cpu"))
    arguments = _mapped(kept, Tensor, [args, kwargs])
    return functools.partial(_run, func, arguments, output, position, seed)


def _run(
    func: Any,
    arguments: Any,
    output: _View | None,
    position: int,
    seed: int | None,
    storage: torch.UntypedStorage,
) -> None:
    if seed is not None:
        torch.default_generator.manual_seed(seed)
    args, kwargs = _mapped(lambda view: view.over(storage), _View, arguments)
    result = func(*args, **kwargs)
    if output:
        output.over(storage).copy_(results_of(result)[position])


def _mapped(convert: Any, kind: type, value: Any) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if type(value) is dict:
        return {name: _mapped(convert, kind, each) for name, each in value.items()}
    return [_mapped(convert, kind, e) for e in value] if type(value) in (list, tuple) else value


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(each: Tensor) -> Tensor:
        return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")

    args, kwargs = _mapped(on_meta, Tensor, [args, kwargs])
    try:
        return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except RuntimeError:  # it needs values, or will fail on the CPU too
        return NotImplemented


def _moved(source: Tensor, options: dict[str, Any]) -> Tensor:
    # Torch converts on the CPU, in a temporary tensor, unless the copy is non-blocking.
    dtype = source.dtype if options.get("non_blocking") else options.get("dtype") or source.dtype
    # The emulated GPU keeps a copy of what comes from the host, but not of a parameter.
    weight = Parameter(placeholders.like(source, dtype), requires_grad=False)
    return torch.ops.aten._to_copy.default(weight, **options)


def _stays_on_cpu(options: dict[str, Any]) -> bool:
    return torch.device(options.get("device") or "cpu").type == "cpu"

"""Finding tensors in users' objects, the storages behind them, and the graph behind them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from inspector.results.graph import TensorLayout
from inspector.torch_compat.autograd import Edge, GradFn, made_since, saved_by
from inspector.torch_compat.tensors import (
    base_or_self,
    coo_parts,
    has_storage,
    is_fake,
    is_wrapper,
    nested_parts,
    outside_transforms,
)

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_PLAIN_CONTAINERS = frozenset({*_SEQUENCES, dict, collections.OrderedDict})
_SCALARS = frozenset({str, bytes, bool, int, float, type(None)})
_NOT_DATA = (type, types.ModuleType, torch.nn.Module, logging.Logger)
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
# Deep enough for a batch that holds a cache that holds layers; not for a whole application.
_OBJECT_DEPTH = 4


def contents(root: Any, object_depth: int = _OBJECT_DEPTH) -> Iterator[Any]:
    """`root` and everything in it, once each, through containers and objects' attributes."""
    seen: dict[int, Any] = {}
    pending = [(iter([root]), object_depth)]
    while pending:
        items, depth = pending[-1]
        for item in items:
            kind = type(item)
            if kind in _SCALARS or id(item) in seen:
                continue
            seen[id(item)] = item
            if kind in _PLAIN_CONTAINERS:  # a module has a dozen of these, nearly all empty
                yield item
                if item:
                    pending.append((iter(_members(item)), depth))
                    break
            elif not isinstance(item, _NOT_DATA):
                yield item
                if not isinstance(item, Tensor):
                    if depth and (not callable(item) or _is_callable_data(item)):
                        pending.append((iter(attributes_of(item)), depth - 1))
                    pending.append((iter(_members(item)), depth))
                    break
        else:
            pending.pop()


def _is_callable_data(item: Any) -> bool:
    """Whether a callable holds data, as PyTorch Geometric's batch does. A function never does."""
    if dataclasses.is_dataclass(item) or hasattr(type(item), "__getitem__"):
        return True
    fields = {} if isinstance(item, _FUNCTIONS) else getattr(item, "__dict__", {})
    return any(isinstance(value, Tensor) for value in fields.values())


def _members(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return list(dict.values(item))
    return list(item) if isinstance(item, _SEQUENCES) else []


def attributes_of(item: Any) -> list[Any]:
    if isinstance(item, types.MappingProxyType):
        return list(item.values())
    slots = [
        getattr(item, name, None)
        for cls in type(item).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*slots, getattr(item, "__dict__", None)]


def find_tensors(root: Any) -> list[Tensor]:
    if isinstance(root, Tensor):
        return [root]
    return [item for item in contents(root) if isinstance(item, Tensor)]


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a tensor's bytes: itself, unless it is sparse or a wrapper."""
    if is_wrapper(tensor):
        if hasattr(tensor, "__tensor_flatten__"):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        else:
            inner = list(vars(tensor).values())
        return [part for each in find_tensors(inner) for part in parts_of(each)] or [tensor]
    if has_storage(tensor):
        return [tensor, *nested_parts(tensor)] if tensor.is_nested else [tensor]
    if tensor.layout is torch.sparse_coo:
        return coo_parts(tensor.detach())
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    inner_tensor = outside_transforms(tensor)
    return [] if inner_tensor is tensor else parts_of(inner_tensor)


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    return [part.untyped_storage() for part in parts_of(tensor)]


def allocated_bytes(part: Tensor, device: torch.device, count_fakes: bool = False) -> int:
    """What `device`'s allocator gave for a storage. It gave nothing for NumPy's memory."""
    storage = part.untyped_storage()
    home = part.device if count_fakes else storage.device
    return storage.nbytes() if home == device and storage.resizable() else 0


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The shape, with -1 for a ragged dimension."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    if tensor.layout is torch.jagged:
        return tuple(size if type(size) is int else -1 for size in tensor.shape)
    sizes = nested_parts(tensor)[0].t().tolist()
    return (tensor.size(0), *(row[0] if len(set(row)) == 1 else -1 for row in sizes))


def layout_of(tensor: Tensor) -> TensorLayout:
    kind = _kind(tensor)
    strided = tensor.layout is torch.strided and not tensor.is_nested
    parts = () if kind == "dense" else tuple(shape_of(part) for part in parts_of(tensor))
    return TensorLayout(
        shape_of(tensor),
        tensor.stride() if strided else (),
        dtype_name(tensor.dtype),
        str(tensor.device),
        kind,
        ((tensor.numel(),),) if kind == "nested" else parts,
    )


def _kind(tensor: Tensor) -> str:
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.")
    if tensor.is_nested:
        return "nested"
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return "special"
    if type(tensor) in (Tensor, torch.nn.Parameter) or is_fake(tensor):
        return "dense" if has_storage(tensor) else "special"
    return type(tensor).__name__


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in its one storage, at its strides."""
    special = tensor.is_nested or tensor.is_quantized or is_wrapper(tensor)
    return has_storage(tensor) and not special


def history_of(tensor: Tensor) -> GradFn | None:
    """A tensor's `grad_fn`, or its base's: a view made under no_grad raises once written to."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return base_or_self(tensor).grad_fn


def edge_of(tensor: Tensor) -> Edge | None:
    """Where a computed tensor's gradient goes."""
    return None if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def walk_graph(
    roots: Iterable[GradFn], since: int, stop: Callable[[GradFn], object] = lambda node: False
) -> tuple[list[GradFn], list[Edge]]:
    """The autograd nodes behind `roots` that are numbered `since` or later, and their exits."""
    inside = dict.fromkeys(root for root in roots if root and made_since(root, since))
    exits: dict[Edge, None] = {}
    pending = list(inside)
    while pending:
        for edge in pending.pop().next_functions:
            following = edge[0]
            if following is None or following in inside:
                continue
            if made_since(following, since) and not stop(following):
                inside[following] = None
                pending.append(following)
            else:
                exits[edge] = None
    return list(inside), list(exits)


def saved_tensors(grad_fn: GradFn) -> list[Tensor]:
    return [tensor for saved in saved_by(grad_fn) for tensor in find_tensors(saved)]


def stashed_tensors(grad_fn: GradFn) -> list[Tensor]:
    """What a custom `Function` put on its `ctx` as attributes, where no hook sees it."""
    return find_tensors(getattr(grad_fn, "__dict__", None))


def outputs_of(result: Any, written: Iterable[Tensor], bases: Mapping[int, Tensor]) -> list[Tensor]:
    """What a call produced: the tensors that it returned or wrote to, once each.

    A view that was written to stands for its base, given in `bases` by the view's id.
    """
    tensors = [bases.get(id(tensor), tensor) for tensor in (*find_tensors(result), *written)]
    return list({id(tensor): tensor for tensor in tensors}.values())

"""Marks of Python state that are equal while it is unchanged, and keep none of it alive."""

from __future__ import annotations

import collections
import gc
import inspect
import io
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from inspector.runtime.tensors import attributes_of, contents
from inspector.torch_compat.tensors import attributes_but_buffers, has_storage

_OBJECT_DEPTH = 2
_BY_VALUE = (bool, int, str, bytes, type(None))
_PLAIN_DATA = (*_BY_VALUE, float, list, dict, set, collections.deque, torch.Tensor)
# bitsandbytes notes there the outliers of its last input, which the next call does not read.
_INT8_SCRATCH = "MatmulLtState"


def module_state(module: torch.nn.Module) -> list[Any]:
    attributes = attributes_but_buffers(module)
    functions = (
        inspect.unwrap(f)
        for f in (inspect.getattr_static(type(module), "forward"), *attributes.values())
        if _is_python(f)
    )
    shared = [*vars(type(module)).values(), *(x for f in functions for x in _variables(f))]
    # Only plain data: a logger or a cache among the globals may change without harm.
    plain = [value for value in shared if isinstance(value, _PLAIN_DATA)]
    return [fingerprint(attributes), fingerprint(plain, depth=0), _values(attributes)]


def _is_python(function: Any) -> bool:
    return isinstance(function, types.FunctionType)


def _variables(function: Any) -> list[Any]:
    """The globals that it names, and its closure."""
    if not _is_python(function):
        return []
    names = (name for name in function.__code__.co_names if name in function.__globals__)
    return [*map(function.__globals__.get, names), *gc.get_referents(*function.__closure__ or ())]


def global_generators() -> list[Any]:
    return [random.getstate(), _generator_state(numpy.random.random.__self__)]  # type: ignore[attr-defined]


def fingerprint(root: Any, depth: int = _OBJECT_DEPTH) -> list[Any]:
    marks: list[Any] = []
    ignored = []
    for item in contents(root, depth):
        if type(item).__name__ == _INT8_SCRATCH:
            ignored.append(vars(item))
        elif any(item is each for each in ignored):
            continue
        elif isinstance(item, dict):
            marks.append(list(map(_mark, dict.values(item))))
        elif isinstance(item, list | tuple | set | collections.deque):
            marks.append(list(map(_mark, item)))
        elif isinstance(item, Tensor):
            marks.append(item.requires_grad)
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            marks.append(object())  # its position cannot be read, so it counts as changed
        else:
            # A `__dict__` can be a view that is made anew for each reader, so its id says nothing.
            named = (value for value in attributes_of(item) if not isinstance(value, Mapping))
            marks.append([_generator_state(item), *map(_mark, named)])
    return marks


def _values(attributes: dict[str, Any]) -> list[Any]:
    """The values of small tensors in plain attributes, which NumPy can write to unseen."""
    plain = (t for t in attributes.values() if type(t) is Tensor and t.layout is torch.strided)
    small = (
        t for t in plain if t.is_cpu and not (t.is_nested or t.is_quantized) and t.numel() <= 64
    )
    return [repr(tensor.tolist()) for tensor in small if has_storage(tensor)]


def _mark(value: Any) -> Any:
    return value if type(value) in _BY_VALUE else repr(value) if type(value) is float else id(value)


def _generator_state(item: Any) -> Any:
    if isinstance(item, numpy.random.RandomState):
        _, key, *rest = item.get_state()
        return numpy.asarray(key).tobytes(), rest
    if isinstance(item, numpy.random.Generator):
        return str(item.bit_generator.state)
    if isinstance(item, numpy.ndarray):
        return item.tobytes() if item.nbytes <= 2**16 else None
    return item.getstate() if type(item) is random.Random else None

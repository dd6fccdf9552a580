"""Tensors, their storages, fake tensors, and modules' private state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among a torch function's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    tensors = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, (list, tuple, dict)):
            tensors += tensors_in(item)
    return tensors


def mapped(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A nest of lists, tuples and dicts, with the function applied to each item of this type."""
    return torch.utils._pytree.tree_map_only(kind, function, value)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def base_or_self(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def storage_key(storage: torch.UntypedStorage) -> int:
    """Identifies a storage while it lives. Its data pointer does not: that can be null or move."""
    return storage._cdata


def has_storage(tensor: Tensor) -> bool:
    return _C._has_storage(tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass implements the tensor's operators, and so decides where its bytes are."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_fake(tensor)


def coo_parts(tensor: Tensor) -> list[Tensor]:
    return [tensor._indices(), tensor._values()]


def nested_parts(tensor: Tensor) -> list[Tensor]:
    """The tables that a strided nested tensor keeps beside its values."""
    nested: Any = tensor
    return [
        nested._nested_tensor_size(),
        nested._nested_tensor_strides(),
        nested._nested_tensor_storage_offsets(),
    ]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def attributes_but_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name != "_buffers"}


def outside_transforms(tensor: Tensor) -> Tensor:
    """The ordinary tensor inside the wrappers that `torch.func` puts around it."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The live dictionaries that hold a leaf's gradient hooks."""
    return [h for h in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if h]


def overrides_off() -> contextlib.AbstractContextManager[None]:
    """Hide calls from function modes and from subclasses' `__torch_function__`."""
    return _C.DisableTorchFunction()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def fake_tensor_maker(device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that gives a meta tensor a valueless twin, which claims to be on `device`."""
    mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    return lambda meta: torch._subclasses.FakeTensor(mode, meta.detach(), device).requires_grad_(
        meta.requires_grad
    )


def is_missing_values_error(error: BaseException) -> bool:
    fake = torch._subclasses.fake_tensor
    return isinstance(error, fake.DataDependentOutputException | fake.DynamicOutputShapeException)


FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"


def convert_module(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """`Module.to` with a rule of our own for each tensor."""
    module._apply(convert)


def initialize_lazy(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    module._infer_parameters(module, args, kwargs)


def is_pending_lazy(module: torch.nn.Module) -> bool:
    return "_initialize_hook" in module.__dict__


TO_DLPACK = _C._to_dlpack

# As `storage_key`, but it makes no Python object. One would count as a second owner of the
# storage, and autograd would then add gradients out of place.
storage_key_of = _C._storage_address


def weight_slots(module: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The dict and the key of each weight inside a module. FSDP 1 makes them plain attributes."""
    return [
        (slots, name)
        for part in module.modules()
        for slots in (part._parameters, vars(part))
        for name, value in slots.items()
        if isinstance(value, Tensor)
    ]


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike `named_children`, it has a shared module under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def is_freed(tensor: Tensor) -> bool:
    """Whether it has elements, but its storage has no memory. It is asked before each kernel."""
    if _C._data_address(tensor) or not tensor.numel():
        return False
    return not (tensor.is_meta or tensor._is_zerotensor())

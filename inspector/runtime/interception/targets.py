"""Naming the torch function behind a call, and what its name says about it."""

from __future__ import annotations

import functools
import keyword
from typing import Any

import torch

from inspector.results.graph import Target
from inspector.torch_compat.dispatcher import FUNCTION_NAMESPACES, operator_may_write, operator_name

_NAMESPACES = {
    "F": torch.nn.functional,
    "torch": torch,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    "torch.sparse": torch.sparse,
    "torch.nn.init": torch.nn.init,
    **FUNCTION_NAMESPACES,
}
_COMPUTED_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_QUESTIONS = frozenset(
    (
        "size dim ndimension numel nelement stride storage_offset element_size is_contiguous "
        "is_floating_point is_complex get_device __len__ __hash__ requires_grad_"
    ).split()
)
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in ("add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul").split()
) | {"__setitem__"}
# Whatever hands out a tensor's memory may be followed by a write that nothing sees.
_MAY_WRITE = frozenset(
    (
        "batch_norm instance_norm fused_moving_avg_obs_fake_quant "
        "numpy __array__ __dlpack__ data_ptr untyped_storage storage"
    ).split()
)
# Random operands would change what these do or make them fail.
_READS_VALUES = frozenset(
    (
        "nonzero argwhere unique unique_consecutive histc histogram histogramdd multinomial "
        "cholesky cholesky_inverse cholesky_solve inverse logdet slogdet det svd pinverse "
        "matrix_exp as_strided as_strided_ as_strided_scatter set_ resize_ resize_as_"
    ).split()
)


@functools.lru_cache(maxsize=4096)
def target_of(func: Any) -> Target | None:
    """The function behind a call. None if it only asks a tensor about itself or sets a flag."""
    if operator := operator_name(func):
        return Target(operator.split(".")[1], "function", f"torch.ops.{operator}")
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        attribute = getattr(func.__self__, "__name__", "")
        return (
            Target(attribute, "attribute", attribute) if attribute in _COMPUTED_ATTRIBUTES else None
        )
    if name in _QUESTIONS or name in ("__set__", "__delete__"):
        return None
    op = name[2:-2] if name.startswith("__") else name
    for prefix, namespace in _NAMESPACES.items():
        # Functions such as max_pool2d only dispatch to the private twin that a mode is shown.
        for public in (name, name.removeprefix(prefix.removeprefix("torch.") + "_")):
            if _member(namespace, public) is func:
                return Target(op, "function", f"{prefix}.{public}")
    owner = getattr(func, "__objclass__", None)
    if getattr(torch.Tensor, name, None) is func or owner in torch.Tensor.__mro__[:-1]:
        return Target(op, "method", name)
    for method in ("__pow__", "__ipow__"):  # wrappers that carry the name of what they wrap
        if getattr(torch.Tensor, method) is func:
            return Target(op, "method", method)
    return object_target(op)


def _member(namespace: Any, name: str) -> Any:
    # torch's own __getattr__ imports modules and warns.
    return vars(torch).get(name) if namespace is torch else getattr(namespace, name, None)


def object_target(op: str) -> Target:
    usable = op.isidentifier() and not keyword.iskeyword(op) and op not in ("torch", "F", "out")
    return Target(op, "object", op if usable else "function")


def may_write(func: Any, target: Target, kwargs: dict[str, Any]) -> bool:
    name = target.path.rpartition(".")[2]
    if target.path.startswith("torch.ops."):
        return operator_may_write(func)
    return (
        (name.endswith("_") and not name.endswith("__"))
        or name in _IN_PLACE_OPERATORS
        or name in _MAY_WRITE
        or bool(kwargs.get("inplace"))
        or kwargs.get("out") is not None
        or kwargs.get("max_norm") is not None
    )


def needs_real_operands(target: Target, device: torch.device) -> bool:
    if device.type == "cuda" and target.op in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return True  # cuDNN copies weights that do not lie in one storage, as the model's do
    custom = target.path.startswith("torch.ops.") and not target.path.startswith("torch.ops.aten.")
    return custom or target.op in _READS_VALUES or target.op.startswith("linalg_")

"""Running a model for the shapes of its results, without its weights or its arithmetic.

On `meta` alone most models fail, since they read their masks, grids and token ids. Here those stay
real. Each weight is one number, and the costly calls are asked only for their shapes.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import CallbackMode
from inspector.runtime.workloads.zoo.hf.configuration import quiet
from inspector.runtime.workloads.zoo.hf.spec import ModelSpec

_COSTLY = frozenset(
    "linear addmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d matmul __matmul__ mm bmm "
    "scaled_dot_product_attention".split()
)
_FILL = 0.01  # not zero, which a norm would divide by


def _on_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, Tensor) else value


def _shapes_only(func: Function, args: Args, kwargs: Kwargs) -> Any:
    name = getattr(func, "__name__", "")
    if name in _COSTLY and "out" not in kwargs:
        result = func(*map(_on_meta, args), **{k: _on_meta(v) for k, v in kwargs.items()})
        return torch.full_like(result, _FILL, device="cpu")
    if name == "dropout" and args:
        return args[0]
    if name == "masked_scatter" and len(args) == 3:
        # torch would leave out the features that have no placeholder, and say nothing.
        places = int(args[1].expand_as(args[0]).sum())
        if places != args[2].numel():
            raise ValueError(f"{args[2].numel()} features have {places} places in the text")
    return func(*args, **kwargs)


@contextlib.contextmanager
def dry_model(spec: ModelSpec) -> Iterator[Any]:
    """A model for dry runs alone, so that nothing it caches reaches the one that is measured."""

    def to_meta(module: torch.nn.Module, name: str, weight: Tensor) -> Any:
        return None if weight.is_meta else torch.nn.Parameter(weight.to("meta"), False)

    config = copy.deepcopy(spec.config)
    config._attn_implementation = None  # the one that was asked for may need a GPU
    config._experts_implementation = "eager"
    with quiet(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
            model = spec.build(config).train()
        for module in model.modules():
            for name, weight in list(module.named_parameters("", False, remove_duplicate=False)):
                filled = torch.full((), _FILL).to(weight.dtype).expand(weight.shape)
                setattr(module, name, torch.nn.Parameter(filled, False))
        with torch.no_grad(), CallbackMode(_shapes_only):
            yield model

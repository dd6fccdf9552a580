"""Downloading a model's weights after all, when a forward on the CPU first computes with them.

The model is loaded again, this time from its files, and its values are copied over.
"""

from __future__ import annotations

import concurrent.futures
import contextvars
import sys
import urllib.parse
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspector.emulation.pretrained import placeholders
from inspector.torch_compat.tensors import base_or_self, overrides_off, version_of

MAX_BYTES = 2**32
IS_WANTED = contextvars.ContextVar("is_wanted", default=False)  # a loader then downloads as usual


class _Weight(NamedTuple):
    parameter: weakref.ref[Tensor]
    version: int
    is_large: bool

    def if_unchanged(self) -> Tensor | None:
        """The parameter, unless it has left the CPU or the program has given it values."""
        weight = self.parameter()
        if weight is None or not weight.is_cpu:
            return None
        if self.is_large:
            return weight if (pages := placeholders.pages_of(weight)) and pages.is_blank else None
        return weight if version_of(weight) == self.version else None


class _Offer:
    def __init__(
        self, name: str, model: torch.nn.Module, load: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        self.name, self._load = name, load
        self.weights = {
            path: _Weight(weakref.ref(each), version_of(each), placeholders.is_placeholder(each))
            for path, each in model.named_parameters()
        }
        # A conversion gives a module other buffers, and leaves it its parameters.
        self._modules = weakref.WeakValueDictionary(model.named_modules())

    @property
    def is_open(self) -> bool:
        with overrides_off():
            return any(each.if_unchanged() is not None for each in self.weights.values())

    def copy_values(self) -> None:
        IS_WANTED.set(True)
        with torch.random.fork_rng(devices=[]):
            values = self._load()
        targets = {path: each.if_unchanged() for path, each in self.weights.items()}
        for path, module in self._modules.items():
            targets.update(module.named_buffers(path, recurse=False))
        with torch.inference_mode():  # which can also write to a model that was loaded in it
            for path, target in targets.items():
                if target is not None and path in values and target.shape == values[path].shape:
                    target.data.copy_(values[path])


_OFFERS: dict[int, _Offer] = {}  # by the id of each parameter


def offer(name: str, model: torch.nn.Module, load: Callable[[], Mapping[str, Tensor]]) -> None:
    """Note that `load` downloads the state dict of a model that was loaded without its files."""
    weights = list(model.parameters())
    if all(each.is_cpu for each in weights) and sum(each.nbytes for each in weights) <= MAX_BYTES:
        offered = _Offer(name, model, load)
        for weight in weights:
            _OFFERS[id(weight)] = offered
            weakref.finalize(weight, _OFFERS.pop, id(weight), None)


def offer_again(
    model: torch.nn.Module, load: Callable[..., Any], name: str, options: dict[str, Any]
) -> None:
    """`offer` for a model that `load(name, **options)` gave, if that name is of the Hub."""
    where = _on_the_hub(name, options.get("subfolder") or "")
    if where is not None:
        name = where.pop("name")
        options = options | where | {"output_loading_info": False}
        offer(name, model, lambda: load(name, **options).state_dict())


def _on_the_hub(name: str, subfolder: str) -> dict[str, Any] | None:
    """A pipeline gives its models their folders in the Hub's cache, and not their names."""
    if not (folder := Path(name)).is_dir():
        return {"name": name}
    for snapshot in (folder, *folder.parents):
        repository = snapshot.parent.parent
        if snapshot.parent.name == "snapshots" and repository.name.startswith("models--"):
            return {
                "name": repository.name.removeprefix("models--").replace("--", "/"),
                "revision": snapshot.name,
                "subfolder": "/".join((folder / subfolder).relative_to(snapshot).parts),
                "cache_dir": str(repository.parent),
            }
    return None


def is_in_torch_hub(url: str, folder: str | None = None) -> bool:
    """Whether `torch.hub.load_state_dict_from_url` would find the file, and download nothing."""
    name = Path(urllib.parse.urlparse(url).path).name
    return Path(folder or Path(torch.hub.get_dir(), "checkpoints"), name).exists()


def any_offered() -> bool:
    return bool(_OFFERS)


def are_offered(tensors: Iterable[Tensor]) -> bool:
    return bool(_OFFERS) and bool(_offers_for(tensors))


def any_on_cpu() -> bool:
    """Whether the CPU could still come to compute with an offered model. The others are dropped."""
    for offered in set(_OFFERS.values()):
        if not offered.is_open:
            _withdraw(offered)
    return bool(_OFFERS)


def _withdraw(offered: _Offer) -> None:
    for weight in offered.weights.values():
        _OFFERS.pop(id(weight.parameter()), None)


def fetch(tensors: Iterable[Tensor]) -> None:
    """Give the models that these belong to their true values, if they can be had."""
    for offered in _offers_for(tensors):
        _withdraw(offered)
        if not offered.is_open:
            continue
        print(f"inspector: downloading {offered.name}, which the CPU uses.", file=sys.stderr)
        # A thread has none of the modes, the autocast and the recording of the forward.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            if error := pool.submit(offered.copy_values).exception():
                reason = str(error).partition("\n")[0]
                print(f"inspector: {offered.name} stays without weights: {reason}", file=sys.stderr)


def _offers_for(tensors: Iterable[Tensor]) -> set[_Offer]:
    with overrides_off():
        keys = (id(base_or_self(each)) for each in tensors if each.is_cpu)
        return {_OFFERS[key] for key in keys if key in _OFFERS}

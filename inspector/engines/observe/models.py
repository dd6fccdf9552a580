"""Finding a script's models and optimizers."""

from __future__ import annotations

import gc
import weakref

import torch
from torch.nn import Module
from torch.optim import Optimizer

from inspector.engines.observe.annotations import RangeAnnotations
from inspector.engines.observe.names import module_types
from inspector.engines.observe.owners import Owners
from inspector.engines.observe.storage_watcher import StorageWatcher
from inspector.runtime import devices
from inspector.torch_compat import zero
from inspector.torch_compat.calls import announces_its_steps
from inspector.torch_compat.tensors import overrides_off


class FoundOwners(Owners):
    """The heap is searched, because a copy or an unpickled model runs no constructor."""

    def __init__(self, watcher: StorageWatcher, notebook: RangeAnnotations) -> None:
        super().__init__(None, watcher, notebook, is_plain=True)
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.model_type: str | None = None
        self.module_types: dict[str, str] = {}

    def adopt(self, module: Module) -> None:
        if not all(map(self.is_weight, module.parameters())):
            self.search(module)
        if self.name_of(module) is None:
            super().adopt(module)

    def search(self, called: Module | None = None) -> None:
        """The model with the most to train gets the plain names."""
        modules = []
        for item in gc.get_objects():
            if issubclass(kind := type(item), Module) and "_modules" in vars(item):
                modules.append(item)
            elif issubclass(kind, Optimizer) and announces_its_steps(item):
                self.optimizers[id(item)] = item
        inner = {id(child) for module in modules for child in module.children()}
        roots = [
            each
            for each in modules
            if id(each) not in inner and self.name_of(each) is None and not _is_compilers(each)
        ]
        with overrides_off():
            ranked = [(_rank(root, called), root) for root in roots]
        for rank, root in sorted(ranked, key=lambda pair: pair[0], reverse=True):
            if rank[-1] and self._add_root(root, may_be_model=True) == "":
                self.module_types = module_types(root, is_plain=True)
                self.model_type = self.module_types[""]
        self.census(list(self.optimizers.values()))


def _is_compilers(module: Module) -> bool:
    """Its graphs refer to the script's weights and state. One that the script calls is adopted."""
    return isinstance(module, torch.fx.GraphModule) or "_dynamo.output" in type(module).__module__


def _size(weight: torch.Tensor) -> int:
    if torch.nn.parameter.is_lazy(weight):
        return 1
    shard = zero.shard_of(weight)
    return (weight if shard is None else shard).numel()


def _rank(root: Module, called: Module | None) -> tuple[int, bool, int]:
    is_offloaded = devices.is_offloaded(root)
    sizes = [
        (_size(weight), weight.requires_grad)
        for weight in root.parameters()
        if is_offloaded or not weight.is_meta
    ]
    trained = sum(size for size, is_trained in sizes if is_trained)
    return trained, any(each is called for each in root.modules()), sum(size for size, _ in sizes)

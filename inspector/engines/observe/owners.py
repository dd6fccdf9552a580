"""The names of modules and weights, and which storages belong to them and to optimizers."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from inspector.engines.observe import shards
from inspector.engines.observe.annotations import Label, Labels, RangeAnnotations
from inspector.engines.observe.names import module_types, named_modules
from inspector.engines.observe.storage_watcher import StorageWatcher
from inspector.results.schema import AdviceFacts, Training
from inspector.runtime import devices
from inspector.runtime.paging import PagedState
from inspector.runtime.tensors import contents, find_tensors
from inspector.torch_compat import distributed, zero
from inspector.torch_compat.calls import announces_its_steps
from inspector.torch_compat.tensors import overrides_off

_Entries = Iterator[tuple[Tensor | None, Label]]


class Owners:
    """Names modules and weights, and holds them weakly. What has several names keeps its first.

    Without a `model`, it searches the heap for models and optimizers, because a copy or an
    unpickled model runs no constructor.
    """

    def __init__(
        self, model: Module | None, watcher: StorageWatcher, annotations: RangeAnnotations
    ) -> None:
        self._watcher, self._annotations, self._searches = watcher, annotations, model is None
        self.is_plain = model is None or devices.is_sharded(model)  # names leave wrappers out
        # What the searches have found. The types outlast their model.
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.module_types: dict[str, str] = {}
        self.has_fsdp = self._has_zero = False
        self._fsdp_units: list[str] = []  # their classes
        self._frozen: set[str | None] = set()  # names of weights
        self._optimized: set[str | None] = set()
        self.paged = PagedState()
        # By the prefix of their names.
        self._roots = {} if model is None else {"": weakref.ref(model)}
        self._modules: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._weights: dict[int, Label] = {}  # by id, as of the last census
        self._leaves: dict[int, Label] = {}

    @property
    def model(self) -> Module | None:
        return self._roots[""]() if "" in self._roots else None

    def name_of(self, module: Module) -> str | None:
        known = self._modules.get(id(module))
        return known[1] if known and known[0]() is module else None

    def adopt(self, module: Module) -> None:
        """Take in a module that the step calls beside the model: a loss, a teacher, a wrapper."""
        if self._searches and not all(map(self.is_weight, module.parameters())):
            self.search(module)
        if self.name_of(module) is None:
            self._add_root(module)
            self.census()

    def search(self, called: Module | None = None) -> None:
        """Find all models and optimizers. The model with the most to train gets no prefix."""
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
        self.census(list(self.optimizers.values()))

    def _add_root(self, module: Module, may_be_model: bool = False) -> str:
        self._roots = {prefix: root for prefix, root in self._roots.items() if root() is not None}
        kind = type(module).__name__
        prefix, count = "" if may_be_model and "" not in self._roots else f"<{kind}>", 1
        while prefix in self._roots:
            count += 1
            prefix = f"<{kind} {count}>"
        self._roots[prefix] = weakref.ref(module)
        return prefix

    def is_weight(self, leaf: Tensor) -> bool:
        return id(leaf) in self._weights

    def label_of(self, leaf: Tensor) -> Label:
        """The name and module of a leaf, in a label that has no category yet."""
        unowned = Label(None, f"<leaf {len(self._leaves) + 1}>")
        return self._weights.get(id(leaf)) or self._leaves.setdefault(id(leaf), unowned)

    def sharding(self) -> AdviceFacts:
        facts = AdviceFacts(is_sharded=True) if self.has_fsdp or self._has_zero else AdviceFacts()
        if len(self._fsdp_units) == 1:
            is_first = self._fsdp_units[0] == "FullyShardedDataParallel"
            facts["single_fsdp_unit"] = "FSDP" if is_first else "fully_shard"
        return facts

    def training(self) -> dict[str | None, Training]:
        """By name, the weights that do not train. An optimizer of copies hides which it trains."""
        names = {label.parameter for label in self._weights.values()}
        is_plain = not self.sharding() and self._optimized and self._optimized <= names
        found: dict[str | None, Training] = dict.fromkeys(self._frozen, "frozen")
        unoptimized = names - self._optimized - self._frozen if is_plain else ()
        return found | dict.fromkeys(unoptimized, "unoptimized")

    def census(self, optimizers: Iterable[Optimizer] = ()) -> None:
        """Label what modules and optimizers own. Lazy modules and updates bring new storages."""
        self._note(self._of_modules())
        for optimizer in optimizers:
            self.count_optimizer(optimizer)

    def count_gathered(self, module: Module, path: str) -> None:
        """Label the whole weights that FSDP puts in place of its shards as a module begins."""
        if weights := list(module.named_parameters(path, recurse=False)):
            self._note(
                (weight, self._weights.get(id(weight)) or Label("parameter", name, path))
                for name, weight in weights
            )

    def count_optimizer(self, optimizer: Optimizer) -> None:
        self._note(self._of_optimizer(optimizer))
        self.paged.note(optimizer)

    def count_zero(self, optimizer: object) -> None:
        self._has_zero = True
        self._note(shards.zeros_storages(optimizer))

    def count_leaves(self, leaves: Iterable[Tensor]) -> None:
        unowned = [leaf for leaf in leaves if not self.is_weight(leaf)]
        self._note(entry for leaf in unowned for entry in _with_gradient(leaf, self.label_of(leaf)))

    def count_gradients(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Label the results of `autograd.grad`. Only those for weights are gradients."""
        self._note(
            (gradient, self.label_of(leaf)._replace(category="gradient"))
            for leaf, gradient in pairs
            if isinstance(leaf, torch.nn.Parameter)
        )

    def _note(self, entries: _Entries) -> None:
        with overrides_off():
            labelled = [
                (storage_ref, label)
                for tensor, label in entries
                if tensor is not None
                for storage_ref in self._watcher.of([tensor])
            ]
        self._annotations.add(Labels(labelled))

    def _of_modules(self) -> _Entries:
        self._modules, self._weights = {}, {}
        found = []
        for prefix, reference in self._roots.items():
            root = reference()
            for path, module in () if root is None else named_modules(root, prefix, self.is_plain):
                if id(module) not in self._modules:
                    self._modules[id(module)] = (weakref.ref(module), path)
                    found.append((path, module))
        units = [module for _, module in found if distributed.is_fsdp(module)]
        self._fsdp_units = [type(each).__name__ for each in units] or self._fsdp_units
        for unit in units:
            self.has_fsdp = True
            for weight, label in shards.managed_weights(unit, self.name_of):
                self._weights[id(weight)] = label
                yield from _with_gradient(weight, label)
                yield from shards.hidden_storages(weight, label)
            yield from shards.unsynced_gradients(unit, self.name_of)
        for path, module in found:
            for name, weight in module.named_parameters(path, recurse=False):
                label = self._weights.setdefault(id(weight), Label("parameter", name, path))
                note = self._frozen.discard if weight.requires_grad else self._frozen.add
                note(label.parameter)
                yield from _with_gradient(weight, label)
                yield zero.shard_of(weight), label
                yield from ((scale, label) for scale in shards.scales_of(weight))
            for name, buffer in module.named_buffers(path, recurse=False):
                yield buffer, Label("buffer", None, path, name)
            yield from shards.offloaded_weights(module, path)

    def _of_optimizer(self, optimizer: Optimizer) -> _Entries:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                label = self.label_of(weight)
                self._optimized.add(label.parameter)
                yield from _with_gradient(weight, label._replace(category="parameter"))
                state = optimizer.state.get(weight, {})
                for key, value in state.items() if isinstance(state, dict) else [("state", state)]:
                    for tensor in find_tensors(value):
                        yield tensor, label._replace(category="optimizer_state", name=str(key))
        # Such as a learning rate, or copies of the weights that it keeps beside its state.
        others = {k: v for k, v in vars(optimizer).items() if k not in ("state", "param_groups")}
        options = [v for group in optimizer.param_groups for k, v in group.items() if k != "params"]
        for item in contents((others, options), object_depth=0):
            if isinstance(item, Tensor):
                yield item, Label("optimizer_state")


def _with_gradient(leaf: Tensor, label: Label) -> _Entries:
    yield leaf, label
    if not torch.nn.parameter.is_lazy(leaf) and leaf.is_leaf:
        yield leaf.grad, label._replace(category="gradient")
        # Megatron and Transformer Engine accumulate here, and leave `.grad` empty.
        if isinstance(main_grad := vars(leaf).get("main_grad"), Tensor):
            yield main_grad, label._replace(category="gradient")


def _is_compilers(module: Module) -> bool:
    """Whether `torch.compile` made it, with the script's weights. If called, it is adopted."""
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

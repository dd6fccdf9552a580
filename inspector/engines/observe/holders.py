"""Naming what keeps a tensor alive, by following references from the script's variables."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import queue
import sys
import traceback
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy
from torch import Tensor

from inspector.engines.observe.script import is_ours
from inspector.engines.observe.storage_watcher import address_of
from inspector.results.schema import HolderKind
from inspector.runtime.host_memory import collector_paused
from inspector.runtime.tensors import history_of, parts_of
from inspector.torch_compat.autograd import (
    inside_saved,
    leaf_of,
    saved_by,
    sequence_number,
    unpack_hooks_of,
)
from inspector.torch_compat.source_lines import is_installed
from inspector.torch_compat.tensors import overrides_off

_Key = TypeVar("_Key", bound=Hashable)
_LEAVES = frozenset({str, bytes, int, float, bool, type(None), types.CodeType, types.ModuleType})
_MODULE_TABLES = ("._modules", "._buffers", "._parameters")
_LRU_CACHE = type(functools.lru_cache(id))
_ITEM = "[...]"
_MAX_OBJECTS = 1_000_000  # from each kind of variable, nearest first; a data set can have far more


class HolderPath(NamedTuple):
    """The way to an object by names alone, so that it can be found again without being kept."""

    scope: types.CodeType | types.ModuleType | None
    labels: tuple[str, ...]  # a variable's name, and then attributes and keys


class Holder(NamedTuple):
    kind: HolderKind
    variable: str | None = None  # its name and its place
    is_bounded: bool = False
    place: HolderPath | None = None


class _Link(NamedTuple):
    """One reference to an object: from another, or from a variable."""

    item: Any
    label: str  # a variable's name, `.attribute`, or an index
    owner: int | None  # the id of the other object
    scope: types.CodeType | types.ModuleType | None = None  # of a variable


class _Way(NamedTuple):
    links: tuple[_Link, ...]  # from a variable to a tensor
    is_in_graph: bool  # the storage is in that tensor's graph
    keepers: set[int]  # the ids of all objects that lead to the storage


class Suspect(NamedTuple):
    addresses: list[int]  # of storages that have outlived their step, oldest first
    is_extended: bool  # it is one tensor that gets longer


def find_holders(
    suspects: Mapping[_Key, Suspect], carried: set[int], in_libraries: bool
) -> dict[_Key, Holder]:
    """What holds most of each suspect's storages. A suspect without a holder is left out.

    Of several tensors with one graph, those at the `carried` addresses are blamed first. It starts
    either from the script's variables, or from libraries' globals, which takes seconds.
    """
    search = _Search({each for own in suspects.values() for each in own.addresses}, carried)
    holders: dict[_Key, Holder] = {}
    with collector_paused(), overrides_off():
        for roots in [_globals_of_modules(installed=True)] if in_libraries else _scripts_roots():
            if left := [k for k, own in suspects.items() if own.addresses and k not in holders]:
                search.explore(roots)
                holders |= {k: found for k in left if (found := search.holder_of(suspects[k]))}
        del search  # before the collector is on again, and would go through it
    return holders


def length_at(place: HolderPath) -> int | None:
    """The length of the container or the tensor that is at a place now, if one is."""
    if _ITEM in place.labels:
        return None
    if isinstance(place.scope, types.ModuleType):
        variables = dict(vars(place.scope))
        links = list(_variables(variables, place.scope))
    else:
        links = list(_variables_of([each for each in _frames() if each.f_code is place.scope]))
    link = next((each for each in links if each.label == place.labels[0]), None)
    with overrides_off():
        for label in place.labels[1:]:
            link = link and next((each for each in _links_from(link) if each.label == label), None)
        item: Any = link and link.item
        if isinstance(item, Tensor):
            return item.numel()
    kinds = (kind for kind in (list, dict, set, collections.deque) if issubclass(type(item), kind))
    return next((kind.__len__(item) for kind in kinds), None)


def _scripts_roots() -> Iterator[Iterator[_Link]]:
    frames = _frames()[::-1]
    yield _variables_of([each for each in frames if not is_installed(each.f_code.co_filename)])
    yield _globals_of_modules(installed=False)
    yield _variables_of([each for each in frames if is_installed(each.f_code.co_filename)])


def _frames() -> list[types.FrameType]:
    """The frames of all threads, innermost first, but for ours, which would be in a cycle."""
    return [
        frame
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        if not is_ours(frame.f_code)
    ]


class _Search:
    def __init__(self, wanted: set[int], carried: set[int]) -> None:
        self._wanted, self._carried = wanted, carried
        self._links: dict[int, list[_Link]] = {}  # all that lead to an object, by its id
        self._nodes: set[Any] = set()
        self._in_graphs: dict[int, Any] = {}  # objects that only a node leads to
        # By address: the ids of the tensors that keep it, and whether only in their graph.
        self._keepers: dict[int, dict[int, bool]] = collections.defaultdict(dict)

    def explore(self, roots: Iterable[_Link]) -> None:
        pending, with_graphs = collections.deque(roots), []
        limit = len(self._links) + _MAX_OBJECTS
        while pending:
            link = pending.popleft()
            item, kind = link.item, type(link.item)
            if id(item) in self._links:
                self._links[id(item)].append(link)
            elif not _is_our_object(item):
                self._links[id(item)] = [link]
                if issubclass(kind, Tensor):
                    self._note([item], item, is_in_graph=False)
                    with_graphs += [item] if history_of(item) is not None else []
                if len(self._links) + len(pending) < limit:
                    pending += _links_from(link)
        for tensor in sorted(with_graphs, key=self._blame):
            self._explore_graph(tensor)

    def holder_of(self, suspect: Suspect) -> Holder | None:
        """The holder of a suspect. What can grow is blamed before a place that is bounded."""
        count = len(suspect.addresses)
        held: dict[int, list[_Way]] = collections.defaultdict(list)  # by variable
        bounded = 0
        for address in suspect.addresses:
            ways, is_bounded = self._ways_to(address)
            for variable, way in ways.items():
                if len(way.links) > 1 or way.is_in_graph or suspect.is_extended:
                    held[variable].append(way)
                else:
                    is_bounded = True  # a variable has room for one tensor
            bounded += is_bounded
        best = max(held.values(), key=lambda own: (len(own), -len(own[0].links)), default=[])
        if bounded == count > len(best):
            return Holder("variable", is_bounded=True)
        if 2 * len(best) <= count:
            return None
        path, is_in_graph = _shared_path(best), any(way.is_in_graph for way in best)
        place = HolderPath(path[0].scope, tuple(link.label for link in path))
        return Holder("graph" if is_in_graph else "variable", _name(path), place=place)

    def _ways_to(self, address: int) -> tuple[dict[int, _Way], bool]:
        """The shortest way from each variable, and whether one is through a bounded container."""
        keepers = self._keepers.get(address, {})
        ways: dict[int, _Way] = {}
        seen, is_bounded = set(keepers), False
        pending = collections.deque((key, _Way((), each, seen)) for key, each in keepers.items())
        while pending:
            key, way = pending.popleft()
            for link in self._links[key]:
                longer = way._replace(links=(link, *way.links))
                if link.owner is None:
                    ways[id(link)] = longer
                elif _is_bounded(self._links[link.owner][0].item):
                    is_bounded = True
                elif link.owner not in seen:
                    seen.add(link.owner)
                    pending.append((link.owner, longer))
        return ways, is_bounded

    def _blame(self, tensor: Tensor) -> tuple[bool, int]:
        is_carried = not self._carried.isdisjoint(addresses_of([tensor]))
        return not is_carried, sequence_number(history_of(tensor))

    def _explore_graph(self, tensor: Tensor) -> None:
        pending: list[Any] = [history_of(tensor)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                kept = [*saved_by(node), *unpack_hooks_of(node)]
                tensors = self._tensors_in([*kept, getattr(node, "__dict__", None)])
                # Older torch saves a checkpoint's inputs in the graph of a tensor on the side.
                pending += map(history_of, tensors)
                if (leaf := leaf_of(node)) is not None:
                    tensors += [leaf] if leaf.grad is None else [leaf, leaf.grad]
                self._note(tensors, tensor, is_in_graph=True)
                pending += (following for following, _ in node.next_functions)

    def _tensors_in(self, pending: list[Any]) -> list[Tensor]:
        """The tensors in these objects, but not in one that a variable leads to, as to a module."""
        tensors = []
        while pending:
            item = pending.pop()
            if issubclass(type(item), Tensor):
                tensors.append(item)
            elif id(item) not in self._links and id(item) not in self._in_graphs:
                self._in_graphs[id(item)] = item
                if not (_is_our_object(item) or issubclass(type(item), type)):
                    pending += (link.item for link in _links_from(_Link(item, "", None)))
        return tensors

    def _note(self, tensors: list[Tensor], keeper: Tensor, is_in_graph: bool) -> None:
        for address in self._wanted.intersection(addresses_of(tensors)):
            self._keepers[address].setdefault(id(keeper), is_in_graph)


def _is_our_object(item: Any) -> bool:
    return str(getattr(type(item), "__module__", "")).startswith("inspector.")


def _links_from(link: _Link) -> Iterable[_Link]:
    """A link to each child of an object, under the child's first label."""
    links: dict[int, _Link] = {}
    for label, child in _children(link):
        if type(child) not in _LEAVES and id(child) not in links:
            links[id(child)] = _Link(child, label, id(link.item))
    return links.values()


def addresses_of(tensors: list[Tensor]) -> Iterator[int]:
    for tensor in tensors:
        with contextlib.suppress(RuntimeError, ValueError):  # a lazy module's weight has no storage
            for part in parts_of(tensor):
                yield address_of(part) - int(part.storage_offset()) * part.element_size()


def _children(link: _Link) -> Iterator[tuple[str, Any]]:
    """What an object refers to, named things first. No property or `__getattr__` is run."""
    item, kind = link.item, type(link.item)
    if kind is types.FunctionType:  # its globals are a module's, and have names of their own
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
            yield from ((f".<closure>.{name}", each) for each in gc.get_referents(cell))
        yield from ((".<defaults>", item.__defaults__), (".<defaults>", item.__kwdefaults__))
        return
    if issubclass(kind, dict):
        for key, value in list(dict.items(item)):
            if type(key) is str and key.isidentifier():
                yield f".{key}" if link.label in _MODULE_TABLES else f"[{key!r}]", value
            else:
                yield _ITEM, value
    elif issubclass(kind, Tensor) and history_of(item) is None:
        yield ".grad", item.grad
    elif issubclass(kind, numpy.ndarray):
        yield "", item.base
    if kind not in (dict, list, tuple):
        with contextlib.suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(item, "__dict__")
            yield from ((f".{name}", value) for name, value in list(attributes.items()))
        yield from _slots(item)
        yield from (("", data) for data in inside_saved(item))
    if not issubclass(kind, type | Tensor):
        yield from ((_ITEM, each) for each in gc.get_referents(item))


def _slots(item: Any) -> Iterator[tuple[str, Any]]:
    for base in type(item).__mro__:
        if "__slots__" in vars(base):
            for name, member in list(vars(base).items()):
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # it has no value yet
                        yield f".{name}", member.__get__(item)


def _variables_of(frames: list[types.FrameType]) -> Iterator[_Link]:
    for frame in frames:
        variables = frame.f_locals
        yield from _variables(dict(variables), frame.f_code)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
            # Before Python 3.13 the frame keeps this copy, and so its tensors. It is also what
            # `locals()` gives, so the script may have it, beside the frame, us and `getrefcount`.
            is_shared = sys.getrefcount(variables) > 3
            for name, value in list(variables.items()):
                if not is_shared or issubclass(type(value), Tensor):
                    del variables[name]


def _globals_of_modules(installed: bool) -> Iterator[_Link]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and name.partition(".")[0] != "inspector":
            variables = object.__getattribute__(module, "__dict__")
            if is_installed(variables.get("__file__") or "<built-in>") == installed:
                yield from _variables(dict(variables), module)


def _variables(
    variables: dict[str, Any], scope: types.CodeType | types.ModuleType
) -> Iterator[_Link]:
    for name, value in variables.items():
        if type(value) not in _LEAVES and not str(name).startswith("__"):
            yield _Link(value, name, None, scope)


def _shared_path(ways: list[_Way]) -> list[_Link]:
    """The way to the innermost object that all these ways go through."""
    shared = set.intersection(*(way.keepers for way in ways))
    paths = ([*itertools.takewhile(lambda link: id(link.item) in shared, w.links)] for w in ways)
    return max(paths, key=len)


def _name(path: list[_Link]) -> str:
    name = "".join(link.label for link in path if link.label not in _MODULE_TABLES)
    while name.endswith(_ITEM):
        name = name.removesuffix(_ITEM)
    return f"`{name}` in {_place(path[0])}"


def _is_bounded(item: Any) -> bool:
    if type(item) is _LRU_CACHE:
        return item.cache_info().maxsize is not None
    if issubclass(type(item), queue.Queue):
        return bool(item.maxsize > 0)
    return issubclass(type(item), collections.deque) and item.maxlen is not None


def _place(variable: _Link) -> str:
    """The file, and perhaps the line, where a variable is first given a value."""
    scope = variable.scope
    if not isinstance(scope, types.CodeType):
        return Path(vars(scope).get("__file__") or vars(scope)["__name__"]).name
    lines = (
        each.positions.lineno
        for each in dis.get_instructions(scope)
        if each.opname.startswith("STORE_") and each.opname != "STORE_ATTR" and each.positions
        if variable.label in (each.argval if isinstance(each.argval, tuple) else [each.argval])
    )
    return f"{Path(scope.co_filename).name}:{next(lines, None) or scope.co_firstlineno}"

"""Following the modules that a forward enters and leaves."""

from __future__ import annotations

from typing import Any

import torch

from inspector.engines.inspect.capture.builder import Builder
from inspector.engines.inspect.capture.registry import Registry
from inspector.engines.inspect.capture.repeatable import Repeatability
from inspector.engines.inspect.capture.saves import Saves
from inspector.remedies.live.offloading import movable
from inspector.results.graph import Graph, ModuleCall
from inspector.results.schema import ArgumentsRecord
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.recompute import small_buffers
from inspector.runtime.tensors import find_tensors
from inspector.torch_compat.tensors import overrides_off


class Modules:
    def __init__(
        self,
        model: torch.nn.Module,
        graph: Graph,
        registry: Registry,
        saves: Saves,
        builder: Builder,
        for_planning: bool,
    ) -> None:
        self._graph, self._registry, self._saves, self._builder = graph, registry, saves, builder
        self._repeatability = Repeatability(model) if for_planning else None
        self.names = {id(module): name for name, module in model.named_modules()}
        self.running: list[tuple[torch.nn.Module, int]] = [(model, 0)]  # and since which node

    def begin_forward(self, inputs: Any) -> None:
        if self._repeatability:
            self._repeatability.note_inputs(inputs)

    def run(self, call: Function, args: Args, kwargs: Kwargs, inside_region: bool) -> Any:
        """Call a module and record the call. `args` begins with the module."""
        name, given = self.names[id(args[0])], (*args[1:], *kwargs.values())
        judge = None if inside_region else self._repeatability
        with overrides_off():
            inputs = self._storages(given)
            passed = self._arguments(args[1:], given) if judge else None
            entry = judge and judge.enter(name, given, self._saves.users_hook() is not None)
        start, outer = len(self._graph.nodes), self._builder.module
        self.running.append((args[0], start))
        self._builder.module = name
        result, obstacle = None, "raised an error"
        try:
            result = call(*args, **kwargs)
            obstacle = ""
            return result
        finally:
            self.running.pop()
            self._builder.module = outer
            record = ModuleCall(name, start, len(self._graph.nodes), inputs, inside_region)
            if judge and entry:
                with overrides_off():
                    buffers = list(small_buffers(args[0]).values())
                    record = record._replace(
                        outputs=self._storages((result, *buffers)),
                        arguments=passed,
                        buffer_sizes=tuple(entry.buffers),
                        obstacle=obstacle or judge.leave(name, entry, given, buffers),
                    )
            self._graph.module_calls.append(record)

    def end_forward(self) -> None:
        changed = self._repeatability.changed_modules() if self._repeatability else ()
        obstacle = "has state that changes during forward"
        self._graph.module_calls = [
            call._replace(obstacle=call.obstacle or obstacle) if call.module in changed else call
            for call in self._graph.module_calls
        ]

    def _arguments(self, args: Args, given: Args) -> ArgumentsRecord:
        def storages(bare: Any) -> tuple[int, ...]:
            """These tensors' storages, without those that also come in another way."""
            others = self._storages([each for each in given if not any(each is b for b in bare)])
            return tuple(number for number in self._storages(bare) if number not in others)

        keywords = self._storages(given[len(args) :])
        positional = storages([each for each in args if isinstance(each, torch.Tensor)])
        return ArgumentsRecord(
            positional=tuple(number for number in positional if number not in keywords),
            movable=storages(movable(given)),
            has_containers=any(map(_is_container, given)),
        )

    def _storages(self, root: Any) -> tuple[int, ...]:
        tensors = [tensor for tensor in find_tensors(root) if not tensor.is_meta]
        return tuple([s for tensor in tensors for s in self._registry.known_storages(tensor)])


def _is_container(value: Any) -> bool:
    if isinstance(value, list | dict):
        return len(value) > 0
    return not isinstance(value, torch.Tensor | tuple | torch.nn.Module) and bool(
        find_tensors(value)
    )

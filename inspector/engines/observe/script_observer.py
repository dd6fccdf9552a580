"""An observer that stays for a whole script, and that costs next to nothing between windows."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from inspector.engines.observe.annotations import RangeAnnotations
from inspector.engines.observe.models import FoundOwners
from inspector.engines.observe.observer import Observer
from inspector.engines.observe.origins import COMPILED
from inspector.engines.observe.storage_watcher import StorageWatcher
from inspector.runtime import interrupts
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.patches import Region
from inspector.torch_compat.calls import has_mode, insert_mode, remove_mode
from inspector.torch_compat.tensors import overrides_off, version_of

PIECE_CALLS = 25_000  # the profiler keeps about 2 KiB for each until it is stopped


class Supervisor(Protocol):
    """It is only called at moments when the profiler may be stopped."""

    is_waiting: bool  # for the first torch call

    def on_first_call(self) -> None: ...
    def on_many_calls(self) -> None: ...
    def on_update(self, optimizers: list[Optimizer]) -> None: ...
    def on_forward(self, is_evaluation: bool) -> None: ...
    def on_work(self) -> None: ...


class ScriptObserver(Observer):
    owners: FoundOwners

    def __init__(
        self, watcher: StorageWatcher, notebook: RangeAnnotations, supervisor: Supervisor
    ) -> None:
        super().__init__(
            FoundOwners(watcher, notebook), watcher, notebook, supervisor.on_many_calls
        )
        self._supervisor = supervisor
        self._is_listening = True
        self._modules_entered = self._backwards_entered = 0  # also outside windows
        self._is_in_engine_step = False
        self._updated: list[Optimizer] = []
        self._has_searched = False

    def listen_if_needed(self) -> None:
        """The function mode is what makes each call slow."""
        mode = self._interceptor.mode
        if self._notebook.is_open and not self._is_listening:
            insert_mode(mode)
            self._is_listening = True
        # Inside its own handler it is off the stack, and torch will put it back.
        elif not (self._notebook.is_open or self._supervisor.is_waiting) and has_mode(mode):
            remove_mode(mode)
            self._is_listening = False

    def take_calls(self) -> int:
        calls, self._calls = self._calls, 0
        return calls

    def _is_past_limit(self) -> bool:
        return self._calls > PIECE_CALLS

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if self._supervisor.is_waiting:
            self._supervisor.on_first_call()
        return super().on_call(func, args, kwargs)

    def on_module(self, call: Function, args: Args, kwargs: Kwargs) -> Any:
        if not (self._modules_entered or self._backwards_entered):
            self._supervisor.on_forward(not (torch.is_grad_enabled() or args[0].training))
            self.listen_if_needed()
            interrupts.check()
        self._modules_entered += 1
        try:
            return super().on_module(call, args, kwargs)
        finally:
            self._modules_entered -= 1

    def on_region(self, region: Region, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if region.op != COMPILED or self._backwards_entered or self._modules_entered:
            return super().on_region(region, func, args, kwargs)
        self._supervisor.on_work()
        # An optimizer's step in compiled code calls none of our hooks. Its weights show it.
        self._search_once()
        before = [(each, _version(each)) for each in self.owners.optimizers.values()]
        result = super().on_region(region, func, args, kwargs)
        self._updated += (each for each, version in before if _version(each) != version)
        self._report_updates()
        return result

    def _on_backward(self, run: Function, args: Args, kwargs: Kwargs) -> Any:
        if not self._backwards_entered:
            self._supervisor.on_work()
            self._search_once()
        self._backwards_entered += 1
        # Outside a window, a gradient's hook runs on whichever thread autograd chooses.
        everywhere = (
            contextlib.nullcontext if self._notebook.is_open else self._interceptor.on_all_threads
        )
        try:
            with everywhere():
                result = super()._on_backward(run, args, kwargs)
        finally:
            self._backwards_entered -= 1
        self._report_updates()
        return result

    def _on_engine_step(self, step: Function, args: Args, kwargs: Kwargs) -> Any:
        """ZeRO steps the optimizer once for each group of weights. Together they are one step."""
        self._is_in_engine_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._is_in_engine_step = False
        self._report_updates()
        return result

    def _after_step(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        self._updated.append(args[0])
        self.settings.note_optimizer(args[0])
        if self._is_in_engine_step:  # afterwards the optimizer no longer shows this group
            return super()._after_step(original, args, kwargs)
        result = original(*args, **kwargs)
        self._report_updates()
        return result

    def _search_once(self) -> None:
        """A model that runs only inside regions is never an outermost module."""
        if self._notebook.is_open and not self._has_searched:
            self._has_searched = True
            self.owners.search()

    def _report_updates(self) -> None:
        """Those in a gradient's hook wait for the end of backward."""
        if self._updated and not (self._backwards_entered or self._is_in_engine_step):
            updated, self._updated = self._updated, []
            if self._notebook.is_open:
                if any(id(each) not in self.owners.optimizers for each in updated):
                    self.owners.search()
                for each in updated:
                    self.owners.count_optimizer(each)
            self._supervisor.on_update(updated)
            self.listen_if_needed()
            interrupts.check()


def _version(optimizer: Optimizer) -> int:
    with overrides_off():
        return sum(version_of(w) for g in optimizer.param_groups for w in g["params"])

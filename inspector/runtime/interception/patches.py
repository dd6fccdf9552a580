"""Every global of torch that Inspector replaces. Each is put back when its block ends.

A replacement acts on the calls of one thread, and passes the others on. The whole list is in
this module's functions, and in `Interceptor`'s `installed` and `installed_for_training`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import inspect
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from inspector.results.errors import InspectorError
from inspector.results.other_ranks import LOAD
from inspector.runtime.interception.arguments import Args, Function, Kwargs
from inspector.runtime.interception.replacements import Handler, Replacements
from inspector.torch_compat import compiler, distributed, loaders, zero
from inspector.torch_compat.allocator import PEAK_RESETTERS, STATISTICS_READERS
from inspector.torch_compat.autograd import (
    ENGINE_ENTRY,
    checkpoint_functions,
    engine_with_one_entry,
)
from inspector.torch_compat.calls import (
    AFTER_OPTIMIZER_STEP,
    COMPILER,
    FUNCTION_BASE,
    SCRIPT_CALLABLES,
    SCRIPT_COMPILER,
    apply_function,
    is_jit_tracing,
    never_compiled,
    remove_mode,
    without_mode,
    wrapper_codes,
    wrapper_factories,
)
from inspector.torch_compat.profiler import PROFILER_STARTS
from inspector.torch_compat.source_lines import current_line, warnings_at_the_models_line

if TYPE_CHECKING:
    from inspector.runtime.ranks.playing import SimulatedRank

STORAGE_MOVER = torch.serialization.default_restore_location
COLLECTIVE_OPERATORS = ("torch.ops.c10d", "torch.ops._c10d", "torch.ops._dtensor")
_COLLECTIVES = (
    "all_gather all_gather_coalesced all_gather_into_tensor all_gather_single all_gather_object "
    "all_reduce all_reduce_coalesced all_to_all all_to_all_single barrier batch_isend_irecv "
    "broadcast broadcast_object_list gather gather_object gather_single irecv isend "
    "monitored_barrier recv reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor "
    "scatter send"
).split()


@contextlib.contextmanager
def collectives_refused() -> Iterator[None]:
    """Refuse collectives, whose replay has no partner. No mode sees a barrier, or backward's."""
    with Replacements() as replace:
        if dist.is_available() and dist.is_initialized():
            for name in _COLLECTIVES:
                if function := getattr(dist, name, None):
                    replace.function(function, functools.partial(refuse_collective, name))
        yield


def refuse_collective(name: str, *call: Any) -> NoReturn:
    raise InspectorError(
        f"The model calls the collective {name} at {current_line()}, and running it again alone "
        "could hang. Inspect the model without it, for example before converting to "
        "SyncBatchNorm, or watch a real step: inspector watch --ranks N SCRIPT.py"
    )


@contextlib.contextmanager
def rendezvous_replaced(handler: Handler) -> Iterator[None]:
    with Replacements(all_threads=True) as replace:
        if dist.is_available():
            replace.function(dist.rendezvous, handler)
        yield


@contextlib.contextmanager
def other_ranks_replaced(others: SimulatedRank) -> Iterator[None]:
    """Hand `others` each way to meet or wait for a rank, apart from the collectives' kernels."""
    with Replacements(all_threads=True) as replace, Replacements() as on_this_thread:

        def on_new_group(original: Function, args: Args, kwargs: Kwargs) -> Any:
            # DeepSpeed is imported by now. It checks lists against rank 0's, which is a twin.
            for owner, name in zero.agreement_checks():
                replace.function(inspect.unwrap(vars(owner)[name]), lambda _, lists, __: lists[0])
            return others.on_new_group(original, args, kwargs)

        replace.function(distributed.group_maker(), on_new_group)
        for owner, name in distributed.work_waits():
            replace.attribute(owner, name, others.on_wait)
        for owner, name in distributed.work_senders():
            replace.attribute(owner, name, others.on_sender)
        for function in (dist.broadcast_object_list, dist.scatter_object_list):
            replace.function(inspect.unwrap(function), others.on_objects)
        replace.function(inspect.unwrap(dist.broadcast), others.on_broadcast)
        replace.function(inspect.unwrap(dist.barrier), others.on_barrier)
        replace.value(*distributed.real_device_types())
        replace.value(dist, "TCPStore", others.store_type)
        for name in ("get", "multi_get", "wait"):
            replace.attribute(dist.Store, name, others.on_store_read)
        replace.function(torch.multiprocessing.start_processes, others.on_spawn)
        on_this_thread.attribute(time, "sleep", others.on_sleep)
        yield


@contextlib.contextmanager
def contexts_announced(handler: Handler) -> Iterator[None]:
    """Route the calls that give a process a context on a GPU, although they allocate nothing."""
    with Replacements(all_threads=True) as replace:
        for function in (torch.cuda.set_device, torch.cuda.synchronize, torch.cuda.mem_get_info):
            replace.function(inspect.unwrap(function), handler)
        yield


@contextlib.contextmanager
def autocast_cache_off(on_request: Callable[[], None]) -> Iterator[None]:
    """Turn autocast's cache off, even for a checkpoint's recomputation, which asks for it."""

    def ignore(original: Function, args: Args, kwargs: Kwargs) -> None:
        if any(args):
            on_request()

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        replace = stack.enter_context(Replacements())
        replace.attribute(torch, "set_autocast_cache_enabled", ignore)
        yield


@contextlib.contextmanager
def peak_statistics_shared(on_read: Handler, on_reset: Handler) -> Iterator[None]:
    """Route reads and resets of GPU peaks, so that a script's and ours do not touch each other."""
    with Replacements(all_threads=True) as replace:
        for places, handler in (
            (STATISTICS_READERS, on_read),
            (PEAK_RESETTERS, on_reset),
        ):
            for owner, name in places:
                if hasattr(owner, name):
                    replace.attribute(owner, name, handler)
        yield


@contextlib.contextmanager
def functions_replaced(places: Iterable[tuple[Any, str, Handler]]) -> Iterator[None]:
    """Route each owner's function of that name through its handler, also in backward's thread."""
    with Replacements(all_threads=True) as replace:
        for owner, name, handler in places:
            replace.attribute(owner, name, handler)
        yield


@contextlib.contextmanager
def attention_replaced(function: Function) -> Iterator[None]:
    """Also for the compiler, and for backward's thread."""
    with Replacements() as replace:
        replace.value(torch.nn.functional, "scaled_dot_product_attention", function)
        yield


@contextlib.contextmanager
def loaders_followed(on_next: Handler, on_next_index: Handler) -> Iterator[None]:
    with Replacements() as replace:
        replace.attribute(loaders.ITERATOR, "__next__", on_next)
        replace.attribute(loaders.ITERATOR, loaders.NEXT_INDEX, on_next_index)
        yield


@contextlib.contextmanager
def saving_announced(before: Callable[[bool], None]) -> Iterator[None]:
    """`before` is told whether a file is written, or a model's or an optimizer's state is read."""

    def announce(writes: bool, original: Function, args: Args, kwargs: Kwargs) -> Any:
        before(writes)
        return original(*args, **kwargs)

    with Replacements() as replace:
        replace.attribute(torch, "save", functools.partial(announce, True))
        for owner in (torch.nn.Module, torch.optim.Optimizer):
            replace.attribute(owner, "state_dict", functools.partial(announce, False))
        yield


@contextlib.contextmanager
def profilers_announced(before: Callable[[], None]) -> Iterator[None]:
    def start(original: Function, args: Args, kwargs: Kwargs) -> Any:
        before()
        return original(*args, **kwargs)

    with Replacements() as replace:
        for owner, name in PROFILER_STARTS:
            replace.attribute(owner, name, start)
        yield


@contextlib.contextmanager
def saves_announced(on_save: Callable[[Any, types.FrameType], None]) -> Iterator[None]:
    """`on_save` gets the context and the caller of each `save_for_backward` on this thread.

    This one stays in place inside compiled code, so it is not routed as the others are.
    """
    owner: Any = compiler.FUNCTION_CONTEXT
    original, thread = owner.save_for_backward, threading.get_ident()

    @never_compiled
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        original(ctx, *tensors)
        if threading.get_ident() == thread:
            on_save(ctx, sys._getframe(1))

    try:
        owner.save_for_backward = save_for_backward
        yield
    finally:
        owner.save_for_backward = original


@contextlib.contextmanager
def cuda_graphs_bypassed(on_bypass: Callable[[], None]) -> Iterator[None]:
    """Run Inductor's code without CUDA graphs, whose next run would overwrite the results."""

    def decline(original: Function, args: Args, kwargs: Kwargs) -> bool:
        if original(*args, **kwargs):
            on_bypass()
        return False

    with Replacements() as replace:
        if compiler.INDUCTOR in sys.modules:
            replace.attribute(*compiler.cuda_graph_switch(), decline)
        yield


class Region(NamedTuple):
    """A call that is one node although it makes many calls."""

    op: str
    identity: object = None  # tells it from others with the same op and operands
    sealed: bool = False  # the calls inside are not Python's, or must not be disturbed


class Listener(Protocol):
    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def on_module(self, call: Function, args: Args, kwargs: Kwargs) -> Any: ...
    def on_region(self, region: Region, func: Function, args: Args, kwargs: Kwargs) -> Any: ...


class CallbackMode(TorchFunctionMode):
    def __init__(self, on_call: Handler) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_jit_tracing():  # even reading a shape would add to the trace
            return func(*args, **(kwargs or {}))
        return self._on_call(func, args, kwargs or {})


def _aliases_of_apply() -> dict[int, tuple[Any, Any]]:
    """Each `alias = MyFunction.apply` with its replacement: a native alias skips the class."""
    return {
        id(item): (item, vars(FUNCTION_BASE)["apply"].__get__(None, item.__self__))
        for item in gc.get_objects()
        if type(item) is types.BuiltinMethodType
        and item.__name__ == "apply"
        and isinstance(item.__self__, type(torch.autograd.Function))
    }


def _never_called() -> Function:
    """Shows how many references the code of a closure has while no closure exists."""

    def wrapper() -> None: ...

    return wrapper


class Interceptor:
    """Shows a listener every call: of torch functions, of modules, and of regions."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._replace = Replacements()
        self._closures: dict[int, str] = {}  # by the id of their code
        self._factories: dict[Function, types.CodeType] = {}
        self.mode = CallbackMode(listener.on_call)
        self.on_this_thread = self._replace.on_this_thread
        self.on_all_threads = self._replace.on_all_threads

    @contextlib.contextmanager
    def installed(self, find_aliases: bool = False) -> Iterator[None]:
        with warnings_at_the_models_line(), self._replace as replace:
            # A global pre-hook is not given keyword arguments, and cannot skip a module.
            replace.attribute(torch.nn.Module, "__call__", self._listener.on_module)
            replace.attribute(torch.overrides, "has_torch_function", self._as_if_absent)
            # The rest are regions, whose beginning and end no mode or hook is told of.
            replace.class_method(FUNCTION_BASE, "apply", apply_function, self._custom_function)
            if find_aliases:
                replace.references(_aliases_of_apply())
            for cls in SCRIPT_CALLABLES:
                replace.attribute(cls, "__call__", self._script)
            replace.function(SCRIPT_COMPILER, self._undisturbed)
            for function in checkpoint_functions():
                replace.function(function, self._region_handler("checkpoint"))
            replace.function(torch.func.jvp, self._region_handler("jvp"))
            replace.function(torch.func.vjp, self._vjp)
            if COMPILER not in sys.modules:
                replace.function(torch.compile, self._first_compile)
            self._divert_factories()
            self._divert_existing_closures()
            self.mode.__enter__()
            try:
                yield
            finally:
                remove_mode(self.mode)  # a script can leave modes on, or ours off

    @contextlib.contextmanager
    def installed_for_training(self, on_backward: Handler, after_step: Handler) -> Iterator[None]:
        with self.installed():
            # Modes are off inside backward, where a checkpoint starts another.
            self._replace.function(ENGINE_ENTRY, on_backward)
            self._replace.value(*engine_with_one_entry())
            # A global hook runs after the optimizer's own, which may have offloaded its state.
            self._replace.attribute(torch.optim.Optimizer, AFTER_OPTIMIZER_STEP, after_step)
            # It copies storages to a GPU, which no mode sees.
            self._replace.function(STORAGE_MOVER, self._region_handler(LOAD))
            yield

    def follow_deepspeed(self, on_step: Handler, on_gather: Handler, on_reduce: Handler) -> bool:
        """Replace DeepSpeed's steps, gathers and reductions. False if it is not imported yet."""
        for places, handler in (
            (zero.steps(), on_step),
            (zero.gatherers(), on_gather),
            (zero.reducers(), on_reduce),
        ):
            for owner, name in places:
                self._replace.attribute(owner, name, handler)
        return bool(zero.steps())

    def _divert_factories(self) -> None:
        """Catch the closures that `torch.compile` and `torch.func` return from now on."""
        for op, factory in wrapper_factories().items():
            if factory not in self._factories:
                self._factories[factory] = code = factory.__code__
                self._closures.update((id(inner), op) for inner in wrapper_codes(code))
                self._replace.function(factory, self._factory)

    def blind(self) -> contextlib.AbstractContextManager[None]:
        return without_mode(self.mode)

    def _as_if_absent(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """Hide our mode from torch's transformer layers, which would leave their fused path."""
        with self.blind():
            return original(*args, **kwargs)

    def _region_handler(self, op: str) -> Handler:
        return functools.partial(self._listener.on_region, Region(op))

    def _custom_function(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        cls = args[0]
        apply = functools.partial(original, cls)
        apply.__qualname__ = f"{cls.__qualname__}.apply"  # type: ignore[attr-defined]
        return self._listener.on_region(Region(cls.__name__, cls), apply, args[1:], kwargs)

    def _script(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        script = args[0]
        call = functools.partial(original, script)
        call.__qualname__ = f"TorchScript {script.name}"  # type: ignore[attr-defined]
        region = Region("script", script, sealed=True)
        return self._listener.on_region(region, call, args[1:], kwargs)

    def _vjp(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        output, pullback, *aux = self._listener.on_region(Region("vjp"), original, args, kwargs)

        def seen_pullback(*args: Any, **kwargs: Any) -> Any:
            region = Region("vjp_backward", object())
            return self._listener.on_region(region, pullback, args, kwargs)

        return output, seen_pullback, *aux

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Lift our mode and patches. A compiler would take them up, and fail or recompile."""
        with self.blind(), self._replace.lifted():
            yield

    def _undisturbed(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        with self.lifted():
            return original(*args, **kwargs)

    def _compiled(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        @functools.wraps(original)
        def undisturbed(*args: Any, **kwargs: Any) -> Any:
            return self._undisturbed(original, args, kwargs)

        region = Region(compiler.region_op(original), id(original), sealed=True)
        return self._listener.on_region(region, undisturbed, args, kwargs)

    def _first_compile(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """Catch the process's first compile, which `torch.cond` may start in mid-forward."""
        importlib.import_module(COMPILER)
        self._divert_factories()
        return original(*args, **kwargs)

    def _divert_existing_closures(self) -> None:
        """Search the heap for wrappers made earlier, if any exist. They could be anywhere."""
        codes = [c for f in self._factories.values() for c in wrapper_codes(f)]
        codes += wrapper_codes(_never_called.__code__)
        *counts, without_closures = map(sys.getrefcount, codes)
        for holder in gc.get_referrers(*codes) if max(counts) > without_closures else ():
            self._divert_closure(holder)

    def _factory(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        # `torch.compile(model)` keeps `model.__call__`, and would compile our replacement.
        closure = original(*map(self._replace.original_of, args), **kwargs)
        self._divert_closure(closure)
        return closure

    def _divert_closure(self, closure: Any) -> None:
        if type(closure) is types.FunctionType and (op := self._closures.get(id(closure.__code__))):
            self._replace.function(
                closure, self._compiled if op == "compiled" else self._region_handler(op)
            )

"""Deciding what to do with each intercepted call of one forward."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.engines.inspect.capture.attempt import Attempt
from inspector.engines.inspect.capture.builder import Builder, Draft
from inspector.engines.inspect.capture.casts import CachedCasts
from inspector.engines.inspect.capture.contexts import current_contexts
from inspector.engines.inspect.capture.hook_state import HookState, rewindable
from inspector.engines.inspect.capture.meta_weights import MetaWeights, needs_real_weights
from inspector.engines.inspect.capture.modules import Modules
from inspector.engines.inspect.capture.recording import Live, NodeJob, Recording
from inspector.engines.inspect.capture.region_log import RegionLog
from inspector.engines.inspect.capture.registry import Registry
from inspector.engines.inspect.capture.saves import Examine, Saves
from inspector.results.errors import InspectorError
from inspector.results.graph import COMPILED_OPS, Target
from inspector.runtime.compiled.origins import origins_reported, region_line
from inspector.runtime.headroom import (
    OutOfRoomError,
    available_bytes,
    is_out_of_memory,
    refused_bytes,
)
from inspector.runtime.interception import targets
from inspector.runtime.interception.arguments import Args, Arguments, Function, Kwargs, identity
from inspector.runtime.interception.patches import (
    COLLECTIVE_OPERATORS,
    Interceptor,
    Region,
    refuse_collective,
)
from inspector.runtime.preserve import Guard, PythonState
from inspector.runtime.tensors import contents, edge_of, layout_of
from inspector.torch_compat.autograd import current_saved_tensors_hooks
from inspector.torch_compat.calls import is_inside_function_forward
from inspector.torch_compat.compiler import compilation_count
from inspector.torch_compat.dispatcher import kernel_switches
from inspector.torch_compat.source_lines import current_line
from inspector.torch_compat.tensors import (
    has_backward_hooks,
    initialize_lazy,
    is_pending_lazy,
    outside_transforms,
    overrides_off,
    tensors_in,
)

_AUTOGRAD_GRAD = Region("autograd_grad", sealed=True)
# TorchScript profiles its first runs and then changes its graph; inductor compiles backward late.
_WARM_UPS = {"script": 3, **dict.fromkeys(COMPILED_OPS, 1)}


@dataclass(frozen=True)
class CaptureConfig:
    """What stays the same over the attempts to record one step."""

    model: torch.nn.Module
    device: torch.device
    on_meta: bool
    guard: Guard
    measure_now: Callable[[Recording, int], None]  # given the number of a job that is live
    report: Callable[[int], None]  # given the number of nodes so far
    live_targets: set[Target] = field(default_factory=set)  # failed on made-up operands
    examiner: Callable[[], Examine] | None = None  # asked anew for each attempt
    for_planning: bool = False
    # In a revisit, the turns of the live calls to measure. Its forward ends after the last.
    turns: frozenset[int] = frozenset()


def _repeats_a_tensor(args: Args) -> bool:
    with overrides_off():
        ids = [id(arg) for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    return len(set(ids)) < len(ids)


def _sharing(draft: Draft) -> tuple[int, ...]:
    """Which operands share a storage. Real ones may, unlike those that a snippet makes."""
    first: dict[int, int] = {}
    return tuple(first.setdefault(s, len(first)) for value in draft.values for s in value.storages)


class Recorder:
    def __init__(self, config: CaptureConfig, attempt: Attempt) -> None:
        self._config = config
        self._device, self._guard = config.device, config.guard
        self.attempt = attempt
        self.recording = Recording(attempt=attempt)
        self._graph = self.recording.graph
        self.registry = Registry(self._graph, config.device)
        self.saves = Saves(self.registry, attempt, config.examiner() if config.examiner else None)
        self.builder = Builder(self.recording, self.registry, self.saves)
        self._casts = CachedCasts(self._graph, self.registry, self.builder, config.device)
        self.meta_weights = MetaWeights(config.device, self.registry) if config.on_meta else None
        self.interceptor = Interceptor(self)
        self.failure: InspectorError | None = None  # in case the model swallows it
        self.certain: set[int] = set()  # storages that a call was seen to allocate
        self.retaining: list[tuple[int, weakref.ref[Tensor]]] = []
        self.modules = Modules(
            config.model,
            self._graph,
            self.registry,
            self.saves,
            self.builder,
            config.for_planning,
        )
        self._switches = kernel_switches()
        self._watch: RegionLog | None = None
        self._hook_state: HookState | None = None  # before the running call
        self._busy = False  # inside a call that is already being recorded or replayed
        self._sealed_seen: set[object] = set()
        self._turns = itertools.count()
        self._compilations = compilation_count()

    @property
    def is_warming_up(self) -> bool:
        """Whether this forward has compiled code. It then runs on, and is recorded again."""
        return not self.attempt.is_warm and compilation_count() != self._compilations

    def register(self, tensor: Tensor, kind: str, name: str | None = None) -> None:
        """Note a tensor that was there before the step."""
        if torch.nn.parameter.is_lazy(tensor):
            return
        storages = self.registry.storages(
            self.meta_weights.twin(tensor) if self.meta_weights else tensor, kind, name
        )
        if edge := edge_of(tensor):
            self.builder.earlier_histories.add(edge)
        if self.meta_weights and tensor.is_meta:
            self.meta_weights.note_invented(storages)

    def register_module(self, module: torch.nn.Module, prefix: str) -> None:
        for name, parameter in module.named_parameters(prefix):
            self.register(parameter, "parameter", name)
            if self._guard.has_muted_hooks(parameter):
                self._graph.note_unrun_hook(f"of the parameter {name}")
        for name, buffer in module.named_buffers(prefix):
            self.register(buffer, "buffer", name)

    def on_module(self, call: Function, args: Args, kwargs: Kwargs) -> Any:
        module = args[0]
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return module.module(*args[1:], **kwargs)
        if self._busy:
            return call(*args, **kwargs)
        name = self.modules.names.get(id(module))
        if name is None or is_pending_lazy(module):
            self._meet(module, name, args[1:], kwargs)
        if has_backward_hooks(module):
            self._graph.note_unrun_hook(f"of the module {name or type(module).__name__}")
        if name is None:
            return call(*args, **kwargs)
        self.recording.settings.note_module(module, name, is_outermost=False)
        if self._watch:
            self._watch.note_module(name, len(self.modules.running))
        return self.modules.run(call, args, kwargs, self._watch is not None)

    def _meet(self, module: torch.nn.Module, name: str | None, args: Args, kwargs: Kwargs) -> None:
        """Take in a module from outside the model, or one that has yet to make its weights."""
        with self._occupied(), self.interceptor.blind():
            if is_pending_lazy(module):
                initialize_lazy(module, args, kwargs)
            held = [item for m in module.modules() for item in contents(vars(m), object_depth=0)]
            # One that forward has just built must be free to go.
            if not any(isinstance(item, Tensor) and self._is_activation(item) for item in held):
                self._guard.protect_module(module)
            if name is not None:
                self.register_module(module, name)

    @contextlib.contextmanager
    def _occupied(self, busy: bool = True) -> Iterator[None]:
        before, self._busy = self._busy, busy
        try:
            yield
        finally:
            self._busy = before

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.meta_weights:
            args, kwargs = self.meta_weights.substitute((args, kwargs))
        target = targets.target_of(func)
        if target is None or self._busy:
            return func(*args, **kwargs)
        self._busy = True
        try:
            return self._dispatch(func, target, args, kwargs)
        except Exception as error:
            self._fail(target.op, error)
            raise
        finally:
            self._busy = False

    def _fail(self, op: str, error: Exception) -> None:
        if is_out_of_memory(error):
            module = f" in {self.builder.module}" if self.builder.module else ""
            node = f"{op}_{len(self._graph.nodes)}{module} ({current_line()})"
            free = available_bytes(self._device)
            self.failure = OutOfRoomError(node, refused_bytes(error), self._device, free)
            raise self.failure from error
        if isinstance(error, InspectorError):
            self.failure = error

    def _dispatch(self, func: Function, target: Target, args: Args, kwargs: Kwargs) -> Any:
        if target.path.startswith(COLLECTIVE_OPERATORS):
            refuse_collective(target.path)
        if func in (Tensor.backward, torch.autograd.backward):
            raise InspectorError(
                f"The model calls backward itself, at {current_line()}. inspect runs the backward: "
                "give it a forward that stops at the loss."
            )
        writes = targets.may_write(func, target, kwargs)
        if writes:
            self._keep_values(tensors_in((args, kwargs)))
        if kwargs.get("generator") is not None:
            self._guard.protect(kwargs["generator"])
        if self._watch:
            return self._watch_call(self._watch, func, target, args, kwargs, writes)
        if is_inside_function_forward():
            self.attempt.need_aliases()
        if func is torch.autograd.grad:
            return self._record_grad(args, kwargs)
        if func in (Tensor.retain_grad, Tensor.register_hook):
            self._note_gradient_use(func, args[0])
        with self._hooks_rewindable():
            return self._record_call(func, target, args, kwargs, writes)

    def _keep_values(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_activation(tensor):
                self._guard.before_write(outside_transforms(tensor))

    def _is_activation(self, tensor: Tensor) -> bool:
        known = [] if torch.nn.parameter.is_lazy(tensor) else self.registry.known_storages(tensor)
        return bool(known) and all(self._graph.storages[s].kind == "activation" for s in known)

    def _note_gradient_use(self, func: Function, tensor: Tensor) -> None:
        if func is Tensor.register_hook:
            self._graph.note_unrun_hook(f"registered at {current_line()}")
        elif (slot := self.builder.value_of(tensor).slot) is not None and not tensor.is_leaf:
            self.retaining.append((slot, weakref.ref(tensor)))

    def _runnable(self, func: Function, target: Target) -> Function:
        return self.meta_weights.watched(func, target) if self.meta_weights else func

    @contextlib.contextmanager
    def _hooks_rewindable(self) -> Iterator[None]:
        """Keep the state of the model's saved-tensor hooks from before a call, for its trials."""
        hook = self.saves.users_hook()
        if hook is None or _is_checkpoints(hook):
            yield
            return
        try:
            with rewindable(current_saved_tensors_hooks()) as self._hook_state:
                yield
        finally:
            self._hook_state = None

    def _record_call(
        self, func: Function, target: Target, args: Args, kwargs: Kwargs, writes: bool
    ) -> Any:
        self.recording.settings.note_call(target.op, args, kwargs)
        draft = self.builder.begin(target, Arguments(args, kwargs), writes)
        result = self._runnable(func, target)(*args, **kwargs)
        self.builder.collect_outputs(draft, result)
        if not draft.outputs:
            return result
        live = (
            target.form == "object"
            or bool(draft.arguments.objects)
            or target in self._config.live_targets
            or targets.needs_real_operands(target, self._device)
            or any(operand.layout.kind != "dense" for operand in draft.operands)
            or any(layout_of(tensor).kind != "dense" for tensor in draft.outputs)
            or self.saves.users_hook() is not None
            or kernel_switches() != self._switches
        )
        self._finish(draft, func, live=live)
        return result

    def _record_grad(self, args: Args, kwargs: Kwargs) -> Any:
        if self.saves.dropping:
            self.attempt.need_saved_tensors()
        # Measuring runs it again, so the graph is only freed afterwards.
        retaining = {**kwargs, "retain_graph": True}
        result = self._record_region(_AUTOGRAD_GRAD, torch.autograd.grad, args, retaining)
        retain = kwargs.get("retain_graph")
        if not (kwargs.get("create_graph") if retain is None else retain):
            self.builder.executed_slots.clear()
            torch.autograd.grad(*args, **kwargs)
            self.registry.release_slots(self.builder.executed_slots)
            self._graph.note("grad_in_forward", source=current_line())
        return result

    def on_region(self, region: Region, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.meta_weights:
            with overrides_off():
                args, kwargs = self.meta_weights.substitute((args, kwargs))
        if self._busy:
            return func(*args, **kwargs)
        self.recording.settings.note_call(region.op, args, kwargs)
        if region.op == "checkpoint" and self.saves.dropping and _repeats_a_tensor(args):
            # Under hooks each would come back as its own, and attention asks if `query is key`.
            self.attempt.need_saved_tensors()
        if self._watch:
            self._watch.calls.append(region)
            with self.interceptor.blind():
                self._watch.note_operands(tensors_in((args, kwargs)))
            with self._unseen_writes(region):
                return func(*args, **kwargs)
        try:
            with self._occupied(), self.interceptor.blind(), self._hooks_rewindable():
                return self._record_region(region, func, args, kwargs)
        except Exception as error:
            self._fail(region.op, error)
            raise

    def _record_region(self, region: Region, func: Function, args: Args, kwargs: Kwargs) -> Any:
        arguments = Arguments(args, kwargs)
        self._keep_values(arguments.tensors)
        draft = self.builder.begin(targets.object_target(region.op), arguments, may_write=True)
        watch = RegionLog(self._graph, self.registry, arguments.tensors, len(self.modules.running))
        before = PythonState()
        before.add_default_generators(self._device)  # a replay must take the same random branches
        if region.sealed:
            module, since = self.modules.running[-1]
            self._graph.sealed_modules.add(self.builder.module)
            if since == len(self._graph.nodes):  # the region is the module's forward
                before.add_modules(module.modules())
            before.add(arguments.objects)
            draft.source = region_line(module) if region.op == "compiled" else None
            with self._unseen_writes(region), self._origins_noted(region):
                result = func(*args, **kwargs)
        else:
            self._watch = watch
            try:
                with self._occupied(False), self.interceptor.mode:
                    result = func(*args, **kwargs)
            finally:
                self._watch = None
        self.builder.collect_outputs(draft, result)
        if draft.outputs:
            for index, tensor in enumerate(arguments.tensors):
                if draft.operands[index].written and id(tensor) in watch.before_writes:
                    draft.live[index] = draft.live[index]._replace(
                        values=watch.before_writes[id(tensor)]
                    )
            draft.module = watch.only_module
            self.certain.update(watch.allocated)
            draft.traits += [region.identity, tuple(watch.calls)]
            regions = [call for call in (region, *watch.calls) if isinstance(call, Region)]
            draft.has_function = any(isinstance(each.identity, type) for each in regions)
            hidden = list(watch.outsiders.values())
            self._finish(draft, func, live=True, hidden=hidden, before=before)
        return result

    @contextlib.contextmanager
    def _origins_noted(self, region: Region) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if region.op == "compiled":
                names, note = self.modules.names, self.registry.note_origin
                reporting = origins_reported(
                    self.builder.module, lambda each: names.get(id(each)), note, self.saves.owner_of
                )
                stack.callback(setattr, self.saves, "on_pack", None)
                self.saves.on_pack = stack.enter_context(reporting)
            yield

    @contextlib.contextmanager
    def _unseen_writes(self, region: Region) -> Iterator[None]:
        """Guard the weights that a sealed region could write to, the first time that it runs."""
        if not region.sealed or region is _AUTOGRAD_GRAD or region in self._sealed_seen:
            yield
            return
        if self.meta_weights:
            raise needs_real_weights("Scripted or compiled code")
        self._sealed_seen.add(region)
        module = self.modules.running[-1][0]
        with contextlib.ExitStack() as stack:
            with overrides_off():
                stack.enter_context(
                    self._guard.unseen_writes([*module.parameters(), *module.buffers()])
                )
            yield
            with overrides_off(), caveats.ignored():
                stack.close()

    def _watch_call(
        self,
        watch: RegionLog,
        func: Function,
        target: Target,
        args: Args,
        kwargs: Kwargs,
        writes: bool,
    ) -> Any:
        operands = tensors_in((args, kwargs))
        watch.note_operands(operands)
        watch.note_module(self.builder.module, len(self.modules.running))
        if writes:
            watch.note_write(operands)
        result = self._runnable(func, target)(*args, **kwargs)
        watch.note_call(target, (*args, *kwargs.values()), operands, tensors_in(result))
        return result

    def _finish(
        self,
        draft: Draft,
        func: Function,
        live: bool,
        hidden: list[Tensor] | None = None,
        before: PythonState | None = None,
    ) -> None:
        draft.contexts = current_contexts(draft.target.op, self._device)
        hidden = hidden or []
        casts = self._casts.split_off(draft, hidden)
        for weight, cast in casts:
            if live:
                hidden += (weight, cast)
            else:
                self.builder.replace_operand(draft, weight, cast)
        if live or not self.saves.dropping:
            self.builder.note_kept_tensors(draft)
        users_hook = self.saves.users_hook() if live else None
        if live:
            self.builder.add_hidden_operands(draft, hidden)
            draft.traits += [*map(identity, draft.arguments.objects.values()), identity(users_hook)]
            draft.traits += [kernel_switches(), _sharing(draft)]
            if draft.target.form == "object":
                draft.traits.append(identity(func))
                draft.arguments.objects[draft.target.path] = func
        turn, revisited = next(self._turns) if live else -1, self._config.turns
        if turn in revisited:
            draft.traits.append(object())  # so that it gets a job of its own
        job = self.builder.commit(draft)
        self._config.report(len(self._graph.nodes))
        if job is None or not live or (revisited and turn not in revisited):
            return
        job.turn = turn
        if self.is_warming_up:
            return
        if _is_checkpoints(users_hook):
            job.obstacle = "it is checkpointed through hooks, and cannot be recomputed alone"
            return
        job.live = Live(
            draft.live,
            draft.arguments.objects,
            functools.partial(self._replaying, before),
            _WARM_UPS.get(draft.target.op, 0),
            allows_hooks=self.saves.dropping and users_hook is None,
            has_function=draft.has_function,
        )
        if not revisited:
            self._measure_now(job, runs_model_code=before is not None)
            return
        places = {id(operand.tensor): index for index, operand in enumerate(draft.live)}
        job.live.casts = {places[id(cast)]: places[id(weight)] for weight, cast in casts}
        with self._casts.cleared():
            self._measure_now(job, runs_model_code=before is not None)
            if turn == max(revisited):
                self.attempt.end_early()

    def _measure_now(self, job: NodeJob, runs_model_code: bool) -> None:
        """Measure a call on its real operands, and leave no trace on the rest of the forward."""
        assert job.live
        self._guard.protect_gradients(
            o.tensor
            for o in job.live.operands
            if isinstance(o.tensor, torch.nn.Parameter) and not self._is_activation(o.tensor)
        )
        state = PythonState()
        state.add_default_generators(self._device)
        state.add(job.live.objects)
        if runs_model_code:
            # Where a region may collect what it does not return, such as a router's logits.
            cells = [
                c for o in job.live.objects.values() for c in getattr(o, "__closure__", None) or ()
            ]
            state.add([gc.get_referents(*cells), *contextvars.copy_context().values()], 0)
            state.add_modules(self._config.model.modules())
        job.live.restore = state.restore
        hook_state = self._hook_state and self._hook_state.again()
        try:
            self._config.measure_now(self.recording, len(self.recording.jobs) - 1)
        finally:
            state.restore()
            if hook_state:
                hook_state.restore()
            self._guard.clear_gradients()
            job.live = None

    @contextlib.contextmanager
    def _replaying(
        self, before: PythonState | None, stand_ins: dict[int, Tensor]
    ) -> Iterator[None]:
        if before:
            before.restore()
        if self._hook_state:
            self._hook_state.restore()
        if not self.meta_weights:
            yield
            return
        self.meta_weights.stand_ins = stand_ins
        caching = torch.is_autocast_cache_enabled()
        try:
            # Autocast has cached the fake weights' casts, and would keep the stand-ins' as well.
            torch.set_autocast_cache_enabled(caching and bool(self._config.turns))
            with self.interceptor.mode:
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            self.meta_weights.stand_ins = {}


def _is_checkpoints(hook: object) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"

"""Recording one real eager forward, loss included, as a graph of nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Iterator

import torch

from inspector.emulation import caveats
from inspector.engines.inspect.capture.attempt import Attempt, StartOverError
from inspector.engines.inspect.capture.meta_weights import MissingValuesError
from inspector.engines.inspect.capture.recorder import CaptureConfig, Recorder
from inspector.engines.inspect.capture.recording import Recording
from inspector.jobs.importing import exit_error
from inspector.results.errors import InspectorError, describe
from inspector.results.graph import Graph
from inspector.runtime.devices import input_devices, misplaced_inputs
from inspector.runtime.tensors import contents, find_tensors, layout_of
from inspector.runtime.workloads.step import Step
from inspector.torch_compat.autograd import current_pack_hook
from inspector.torch_compat.source_lines import line_of
from inspector.torch_compat.tensors import is_missing_values_error

__all__ = ["CaptureConfig", "Recording", "record", "revisit"]

_EVERY_MODULE_HAS = frozenset(vars(torch.nn.Module()))


def record(step: Step, config: CaptureConfig) -> Recording:
    # Under the caller's own saved-tensor hooks, ours would hide them.
    attempt = Attempt(drops_saved=current_pack_hook() is None)
    while True:
        with contextlib.suppress(StartOverError):
            return _record_once(step, config, attempt)
        assert attempt.next
        attempt = attempt.next
        if attempt.is_warm:
            gc.collect()  # the compiler leaves cycles that hold the tensors it was given


def revisit(step: Step, config: CaptureConfig, recording: Recording) -> None:
    """Run the recorded forward again, as far as the live calls at `config.turns`."""
    assert recording.attempt
    with contextlib.suppress(StartOverError):
        _record_once(step, config, dataclasses.replace(recording.attempt))


def _record_once(step: Step, config: CaptureConfig, attempt: Attempt) -> Recording:
    recorder = Recorder(config, attempt)
    graph, registry = recorder.recording.graph, recorder.registry
    graph.on_meta = config.on_meta
    graph.module_types = {name: type(m).__name__ for name, m in step.model.named_modules()}
    try:
        recorder.register_module(step.model, "")
        for tensor in find_tensors((step.args, step.kwargs)):
            recorder.register(tensor, "input")
        recorder.modules.begin_forward((step.args, step.kwargs))
        declared = len(graph.storages)
        attributes = _register_attributes(recorder, step.model)

        with _supplied_values_noted(graph):
            loss = _run_forward(step, config, recorder)
        graph.loss, graph.loss_layout = recorder.builder.value_of(loss), layout_of(loss)
        for slot, reference in recorder.retaining:
            graph.slots[slot].retained = reference() is not None
        registry.end_forward()
        recorder.modules.end_forward()
        alive = registry.alive()
        gc.collect(0)  # the collector is off, so all that forward made is in its first generation
        _note_garbage(graph, alive - registry.alive())
        alive = registry.alive()
        del loss
        for index in alive - registry.alive() - set(graph.loss.storages):
            graph.storages[index].owned_by_graph = True
    finally:
        registry.end_forward()
        config.guard.rewind()
        torch.clear_autocast_cache()
        survivors = registry.alive()
        registry.close()
    _settle_origins(recorder, survivors, declared, attributes)
    recorder.recording.origins = registry.origins
    if recorder.meta_weights and recorder.meta_weights.computes_indices:
        graph.note("meta_indices")
    del recorder.interceptor  # as a cycle, the two would keep tensors until the collector runs
    return recorder.recording


@contextlib.contextmanager
def _supplied_values_noted(graph: Graph) -> Iterator[None]:
    with caveats.collected() as emulation:
        try:
            yield
        except InspectorError as error:
            for supplied in emulation.supplied_notices():  # they may be why it failed
                error.args = (f"{error} {supplied.text}",)
            raise
    graph.notices.update(dict.fromkeys([*emulation.supplied_notices(), *emulation.stand_ins]))


def _note_garbage(graph: Graph, numbers: set[int]) -> None:
    storages = [graph.storages[number] for number in numbers]
    makers = [
        s.maker
        for s in sorted(storages, key=lambda s: -s.nbytes)
        if s.nbytes and s.maker is not None
    ]
    if makers:
        graph.note(
            "reference_cycle", bytes=sum(s.nbytes for s in storages), node=graph.locate(makers[0])
        )


def _register_attributes(recorder: Recorder, model: torch.nn.Module) -> range:
    """Tensors in plain attributes count as buffers, if the step turns out to use them."""
    first = len(recorder.recording.graph.storages)
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _EVERY_MODULE_HAS:
                for item in contents(value, object_depth=0):
                    if isinstance(item, torch.Tensor):
                        recorder.register(item, "buffer", f"{prefix}.{name}".lstrip("."))
    return range(first, len(recorder.recording.graph.storages))


def _run_forward(step: Step, config: CaptureConfig, recorder: Recorder) -> torch.Tensor:
    attempt = recorder.attempt
    torch.clear_autocast_cache()
    try:
        with recorder.saves.installed(), recorder.interceptor.installed(attempt.finds_aliases):
            loss = step.forward(config.device)
    except SystemExit as error:
        raise exit_error("The forward", error) from error
    except Exception as error:
        if attempt.next:
            raise StartOverError from None
        if attempt.drops_saved and "saved tensor hooks" in str(error):
            attempt.need_saved_tensors()  # torch.func refuses to run under any such hooks
        if isinstance(error, InspectorError):
            raise
        raise recorder.failure or _explain(error, step, config) from error
    if attempt.next:
        raise StartOverError
    if recorder.failure:
        raise recorder.failure
    if recorder.is_warming_up:
        attempt.need_steady_step()
    return loss


def _explain(error: Exception, step: Step, config: CaptureConfig) -> InspectorError:
    line = line_of(error)
    if isinstance(error, MissingValuesError) or is_missing_values_error(error):
        return InspectorError(
            f"The model reads the values of a tensor at {line}, and on 'meta' that tensor has "
            "none. Inspect it with real weights and inputs, using fewer layers if it does not fit."
        )
    message = f"The forward raised {describe(error)}, at {line}."
    if elsewhere := input_devices(step) - {config.device, torch.device("meta")}:
        return InspectorError(f"{message} {misplaced_inputs(elsewhere, config.device)}")
    remedy = "Check that the model and its loss run on these inputs in a plain training step"
    return InspectorError(f"{message} {remedy}{', with real weights' if config.on_meta else ''}.")


def _settle_origins(
    recorder: Recorder, survivors: set[int], declared: int, attributes: range
) -> None:
    """Decide about storages that turned up without being seen made.

    One that outlives the step was there before it. Any other was made by an unseen call.
    """
    graph = recorder.recording.graph
    first_use: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        for number in (*(s for value in node.operands for s in value.storages), *node.saved):
            first_use.setdefault(number, index)
    for number in range(declared, len(graph.storages)):
        storage = graph.storages[number]
        if number in attributes:
            storage.is_attribute = storage.kind == "buffer"
            if number not in first_use:
                storage.nbytes = 0
        elif storage.kind == "activation":
            maker = None if storage.maker is None else graph.nodes[storage.maker]
            doubtful = maker and number in maker.internal and number not in recorder.certain
            if doubtful and number in survivors:
                graph.storages[number] = dataclasses.replace(storage, kind="input", maker=None)
        elif number not in survivors and number in first_use and storage.name is None:
            storage.kind, storage.maker = "activation", first_use[number]
            storage.nbytes = storage.nbytes if storage.from_allocator else 0
            graph.nodes[storage.maker].adopted += (number,)
            if storage.nbytes:
                graph.note("unseen_call", source=graph.nodes[storage.maker].source)

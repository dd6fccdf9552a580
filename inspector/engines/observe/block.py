"""Watching a user's own training step, and saying what every byte of it is."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from inspector.emulation import caveats
from inspector.engines.observe import observer as observing
from inspector.engines.observe.allocations import StepLog
from inspector.engines.observe.annotations import RangeAnnotations
from inspector.engines.observe.cycles import collections_noted
from inspector.engines.observe.devices import add_other_device, device_figures, meter_of
from inspector.engines.observe.gap import SystemReading, read_allocator, read_system
from inspector.engines.observe.names import module_types
from inspector.engines.observe.owners import Owners
from inspector.engines.observe.profiler import ProfilerSession
from inspector.engines.observe.replay import replay
from inspector.engines.observe.storage_watcher import StorageWatcher
from inspector.results import schema
from inspector.results.errors import InspectorError, describe
from inspector.results.notices import add_notices, notice
from inspector.results.provenance import cpu_notices
from inspector.results.rank_tables import total_bytes
from inspector.results.run import Run
from inspector.runtime import interrupts
from inspector.runtime.devices import homes_of, is_offloaded, is_on_meta, is_sharded
from inspector.runtime.environment import describe_environment
from inspector.runtime.headroom import is_out_of_memory
from inspector.runtime.host_memory import collector_paused
from inspector.runtime.meters.cuda import CudaAllocatorMeter
from inspector.runtime.ranks.joining import describe_rank
from inspector.runtime.ranks.playing import played_rank
from inspector.runtime.workloads.step import make_step
from inspector.torch_compat.allocator import profiler_is_running
from inspector.torch_compat.autograd import next_sequence_number


@contextlib.contextmanager
def track(
    model: torch.nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> Iterator[Run]:
    """Watch the code in a `with` block, and give every storage that it uses a category.

    The code runs as it would alone. The `Run` has its results once the block has ended, also if
    the block raised.

    Args:
        model: Gives modules and weights their names, and decides the device. It may be sharded, or
            spread over several devices.
        optimizer: One or several. Their state is counted even if the block does not step them.

    Raises:
        InspectorError: The block cannot be tracked. The message says why, and what to do.
    """
    with interrupts.deferred(catchable=True):
        yield from _tracked(model, optimizer)


def _tracked(
    model: torch.nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None
) -> Iterator[Run]:
    homes, optimizers = devices_of(model), _check_optimizers(optimizer)
    _check_meters(homes)
    run, notebook = Run(), RangeAnnotations()
    profiler = ProfilerSession(homes[0], notebook)

    def give_up() -> None:
        # An error would end the user's training, or skip the saving that follows it.
        profiler.cut_short()
        notebook.clear()
        run._why_empty = (
            f"The block made more than {observing.MAX_CALLS:,} torch calls, which is the limit, "
            "and goes on untracked. Track one step, not the loop."
        )
        warnings.warn(run._why_empty, stacklevel=1)

    watcher = StorageWatcher(notebook, homes[0] if homes[0].type == "cuda" else None)
    owners = Owners(model, watcher, notebook, is_plain=is_sharded(model))
    observer = observing.Observer(owners, watcher, notebook, give_up)
    first_sequence = next_sequence_number()
    failure: BaseException | None = None
    resident = {device: meter_of(device).blocks_in_use() for device in homes}
    starts = {device: read_allocator(device) for device in homes}
    with (
        profiler.running(),
        collections_noted(notebook),
        observer.installed(),
        caveats.collected() as emulation,
    ):
        observer.owners.census(optimizers)
        interrupts.check()
        try:
            yield run
        except (Exception, KeyboardInterrupt) as error:  # perhaps for lack of memory
            failure = error
        observer.owners.census(optimizers)
        ends = {device: read_system(device) for device in homes}

    def finish() -> None:
        events, logs, waiting = list(profiler.events()), {}, set(homes)
        while waiting:
            device = waiting.pop()
            blocks = resident.get(device)
            logs[device] = replay(events, notebook, meter_of(device), first_sequence, blocks)
            waiting |= logs[device].other_devices - logs.keys()
        del events
        figures = {d: _figures(log, d, starts.get(d), ends.get(d)) for d, log in logs.items()}
        candidates = [device for device in homes if device.type == homes[0].type]
        first = max(candidates, key=lambda device: total_bytes(figures[device]))
        logs[first].notices.update(dict.fromkeys(emulation.notices()))
        document = _assemble(model, first, figures[first], logs[first], failure)
        for each in optimizers:  # its step may have run out of memory
            observer.settings.note_optimizer(each)
        document["settings"] = observer.settings.on(first, starts[first].reserved)
        for device in sorted(logs.keys() - {first}, key=str):
            add_other_device(document, device, figures[device], logs[device])
        run._finished = document
        for log in logs.values():
            log.clear()
        notebook.clear()

    try:
        if not profiler.was_cut_short:
            run._why_empty = "An interrupt or an error came before they were worked out."
            with collector_paused():  # the replay's objects would set off a walk of the whole heap
                interrupts.interruptible(finish)
    except InspectorError:
        if failure is None:
            raise
    if failure:
        try:
            raise failure
        finally:
            failure = None  # its traceback holds this frame, and the block's tensors


def devices_of(model: torch.nn.Module) -> list[torch.device]:
    """Where its weights are and where it computes, GPUs first."""
    make_step(model, (), None, None)
    if is_on_meta(model) and not is_offloaded(model):
        raise InspectorError(
            "The model's weights are on 'meta', by choice or because they do not fit, and tracking "
            "runs a real step. Use a smaller model, or `inspect` (`inspector run`), which does not."
        )
    return homes_of(model)


def _check_meters(devices: list[torch.device]) -> None:
    if profiler_is_running():
        raise InspectorError(
            "A torch profiler or another track is running, and torch allows only one at a time. "
            "Track before or after its block."
        )
    if devices[0].type == "cuda":
        CudaAllocatorMeter(devices[0]).check_backend()


def _check_optimizers(given: Any) -> list[Optimizer]:
    if given is None:
        return []
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise InspectorError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not "
                f"{type(each).__name__}. Pass the one inside a wrapper, or leave it out."
            )
    return optimizers


def _figures(
    log: StepLog, device: torch.device, start: SystemReading | None, end: SystemReading | None
) -> schema.DeviceFigures:
    """A device that has none of the model's weights was not read before and after the block."""
    allocated = reserved = None
    if device.type == "cuda":
        allocated = max((start and start.allocated) or 0, log.allocated_bytes)
        reserved = max((start and start.reserved) or 0, log.reserved_bytes)
    return device_figures(log, device, end or read_system(device), allocated, reserved)[0]


def _assemble(
    model: torch.nn.Module,
    device: torch.device,
    figures: schema.DeviceFigures,
    log: StepLog,
    failure: BaseException | None,
) -> schema.RunDocument:
    ending = [notice("block_raised", error=describe(failure))] if failure else []
    ending += [notice("out_of_memory")] if failure and is_out_of_memory(failure) else []
    environment = describe_environment(device, on_meta=False) | describe_rank(device)
    types = module_types(model, is_plain=is_sharded(model))
    document = schema.RunDocument(
        format="inspector-run",
        version=2,
        model=types[""],
        environment=environment,
        **figures,
        notices=[],
        module_types=types,
    )
    makers = (block.maker.name for block in log.blocks if block.maker)
    played = played_rank()
    add_notices(document, [*ending, *log.notices, *cpu_notices(environment, makers)])
    add_notices(document, played.notices() if played else [])
    return document

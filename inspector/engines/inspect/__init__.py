"""The main job: record a step, measure its nodes, and add them up to a profile."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from inspector.engines.inspect import tables
from inspector.engines.inspect.measure.timing import add_time_of_sums
from inspector.engines.inspect.measurement import Measurement, measured
from inspector.engines.inspect.origins import Origins, find_origins
from inspector.engines.inspect.records import graph_record
from inspector.engines.inspect.unused import unused_notices
from inspector.engines.inspect.verification import plain_step
from inspector.results import schema
from inspector.results.errors import InspectorError
from inspector.results.holdings import held_tensors
from inspector.results.notices import Notice, add_notices, notice
from inspector.results.profile import Profile
from inspector.results.progress import Progress
from inspector.results.provenance import cpu_notices, is_emulated
from inspector.results.random_paths import random_path_notices
from inspector.runtime import interrupts
from inspector.runtime.compiled.pools import pool_notices
from inspector.runtime.devices import place
from inspector.runtime.environment import describe_environment
from inspector.runtime.host_memory import collector_paused
from inspector.runtime.kv_cache import cache_owners
from inspector.runtime.meters import choose_meter
from inspector.runtime.meters.base import Meter
from inspector.runtime.source_text import texts_at
from inspector.runtime.workloads.step import Step, make_step
from inspector.simulation.budgeted import rounding_notices
from inspector.simulation.step import Simulation


def inspect(
    model: torch.nn.Module,
    args: tuple[Any, ...] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    device: str | torch.device | None = None,
    meter: str = "auto",
    timing: bool = True,
    verify: bool = False,
) -> Profile:
    """Measure what one training step of `model(*args, **kwargs)` keeps in memory.

    The model, its inputs and the random generators are left as they were.

    Args:
        loss: Maps the output to a scalar. By default it is the output if that is a scalar, else
            its `loss` field, else the sum of its differentiable tensors.
        device: Where to measure a model that is on `meta`.
        meter: "auto", "allocator" or "process".
        timing: Also time each node, which takes a few more runs of each.
        verify: Also run one plain step, and put its figures in `profile.verification`.

    Raises:
        InspectorError: The step cannot be measured. The message says why, and what to do.
    """
    return inspect_step(make_step(model, args, kwargs, loss), device, meter, timing, verify)


@interrupts.deferred()
def inspect_step(
    step: Step,
    device: str | torch.device | None,
    meter_name: str,
    timing: bool,
    verify: bool,
    progress: Progress = lambda *_: None,
) -> Profile:
    where, on_meta = place(step, device)
    if verify and on_meta:
        raise InspectorError(
            "Verification runs a plain step, which a model on 'meta' cannot do. Use real weights, "
            "or inspect without verifying."
        )
    meter, notices = choose_meter(meter_name, where)
    verification, progress = None, interrupts.checking(progress)
    with measured(step, meter, on_meta, timing, progress) as measurement:
        if timing:
            add_time_of_sums(measurement.costs, measurement.ledger.sums, meter)
        origins = find_origins(measurement.recording, measurement.ledger, progress)
        if verify:
            progress("Verifying", 0, None)
            measurement.guard.rewind()
            verification = plain_step(step, meter, measurement.guard)
    with collector_paused():  # it would walk the whole heap several times over a large graph
        return interrupts.interruptible(
            _assemble, step.model, measurement, origins, meter, timing, verification, notices
        )


def _assemble(
    model: torch.nn.Module,
    measurement: Measurement,
    origins: Origins,
    meter: Meter,
    timing: bool,
    verification: schema.Verification | None,
    notices: list[Notice],
) -> Profile:
    recording, costs, ledger = measurement.recording, measurement.costs, measurement.ledger
    graph = recording.graph
    nodes = tables.node_rows(recording, costs, ledger)
    saved = tables.saved_rows(graph, nodes, ledger, origins.found)
    document = schema.ProfileDocument(
        format="inspector-profile",
        version=3,
        model=graph.module_types[""],
        environment=describe_environment(meter.device, graph.on_meta),
        meter=meter.name,
        resolution_bytes=meter.resolution,
        held_bytes=sum(node["mem_held"] for node in nodes),
        peak_bytes=0,  # simulated below, from the rest
        resident_bytes=sum(s.nbytes for s in graph.storages if s.kind != "activation"),
        verification=verification,
        unmeasured=measurement.unmeasured(),
        notices=[],
        notice_codes=[],
        nodes=nodes,
        saved=saved,
        modules=tables.module_rows(graph, nodes, saved, ledger, origins.opened, timing),
        settings=recording.settings.record,
        graph=graph_record(recording, costs, ledger, origins.found, meter),
        lines=texts_at(row["source"] for rows in (nodes, saved) for row in rows),
    )
    if uncached := [path for path, is_on in cache_owners(model).items() if not is_on]:
        document["settings"] = document["settings"] | schema.AdviceFacts(uncached=uncached)
    simulation, environment = Simulation(document), document["environment"]
    document["peak_bytes"] = int(simulation.levels.max())
    notices += [
        *measurement.notices(),
        *origins.notices,
        *pool_notices(meter.device),
        *random_path_notices(document),
        *rounding_notices(simulation),
        *unused_notices(graph, model),
    ]
    notices += cpu_notices(environment, (row["op"] or "" for row in held_tensors(document)))
    if timing and is_emulated(environment):
        notices.append(notice("estimated_times"))
    add_notices(document, notices)
    return Profile(document)

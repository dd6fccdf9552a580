"""A run as one of torch's memory snapshots, for torch's viewer."""

from __future__ import annotations

import functools
import os
from typing import Any

from inspector.loading import load
from inspector.loading.snapshots.records import OURS
from inspector.results.errors import InspectorError
from inspector.results.names import tensor_text
from inspector.results.run import Run, trace_of
from inspector.results.schema import UNKNOWN, TraceStorage
from inspector.results.trace import Trace
from inspector.simulation.allocator import LARGEST_SMALL, in_granules

_FIRST_ADDRESS = 2**40
_ALLOCATING = ("segment_alloc", "alloc")
_FREEING = ("free_requested", "free_completed", "segment_free")


def snapshot(run: Run | str | os.PathLike[str]) -> dict[str, Any]:
    """What `torch.cuda.memory._snapshot()` would give for a run. Pickle it for torch's viewer.

    A run has no addresses, so each storage gets a segment of its own, and none is cached.
    """
    run = _loaded(run)
    trace, writer = trace_of(run), _Writer(trace_of(run))
    history = []
    for time, event in enumerate(trace.events, 1):
        for action in _FREEING if event.is_free else _ALLOCATING:
            history.append(writer.entry(action, event.storage, time))
    left = [number for number, time in enumerate(trace.freed_at) if time == trace.end]
    # The viewer colours by category, and fails if no entry has the category "unknown".
    end = {"action": "snapshot", "addr": 0, "size": trace.size_of(left), "stream": 0}
    facts = {key: run.environment.get(key) for key in ("device", "gpu_name", "emulated")}
    return {
        "segments": [writer.segment(number) for number in left],
        "device_traces": [[*history, {**end, "frames": [], "category": UNKNOWN}]],
        OURS: _known(facts),
    }


def _loaded(source: Any) -> Run:
    if isinstance(source, str | os.PathLike):
        beside = os.path.join(source, "run.json")
        source = load(beside if os.path.isfile(beside) else source)
    if not isinstance(source, Run):
        raise InspectorError(
            f"A snapshot is made from a run, not from a {type(source).__name__}. Give what "
            "inspector.track returns, or the run.json of `inspector track --out`."
        )
    return source


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._addresses = [_FIRST_ADDRESS]
        for storage in trace.storages:
            self._addresses.append(self._addresses[-1] + in_granules(max(storage["bytes"], 1)))
        self._streams = {event.storage: event.stream or 0 for event in trace.events}
        self._place = functools.cache(_place)  # a pickle writes what is shared only once

    def entry(self, action: str, number: int, time: int) -> dict[str, Any]:
        return {
            "action": action,
            "addr": self._addresses[number],
            "stream": self._streams.get(number, 0),
            **_described(self._trace.storages[number]),
            **self._place(**self._trace.event_rows[time]),
        }

    def segment(self, number: int) -> dict[str, Any]:
        trace, address = self._trace, self._addresses[number]
        storage = trace.storages[number]
        call = None if storage["call"] is None else trace.spans[storage["call"]]
        op, source = (call.name, call.source) if call else (None, None)
        size = storage["bytes"]
        block = {"address": address, "requested_size": size, "state": "active_allocated"}
        return {
            "device": 0,
            "address": address,
            **dict.fromkeys(
                ("total_size", "allocated_size", "active_size", "requested_size"), size
            ),
            "stream": self._streams.get(number, 0),
            "segment_type": "large" if size > LARGEST_SMALL else "small",
            "segment_pool_id": (0, 0),
            "is_expandable": False,
            "frames": [],
            "blocks": [{**block, **_described(storage), **self._place(None, op, None, source)}],
        }


def _described(storage: TraceStorage) -> dict[str, Any]:
    shape, dtype = storage["shape"], storage["dtype"]
    tensor = tensor_text(shape, dtype) if shape is not None and dtype else None
    words = (storage["category"], tensor, storage["parameter"], storage["name"])
    return {
        "size": storage["bytes"],
        "category": storage["category"],
        "user_metadata": " ".join(filter(None, words)),
    }


def _place(
    phase: str | None, op: str | None, module: str | None, source: str | None
) -> dict[str, Any]:
    """Frames for the viewer, from the call out to the phase, and the same facts for `load`."""
    file, _, line = (source or "").rpartition(":")
    if not (file and line.isdecimal() and len(line) < 10):
        file, line = source or "<op>", "0"
    frames = [{"filename": file, "line": int(line), "name": op or ""}] if op or source else []
    for kind, name in (("<module>", module), ("<phase>", phase)):
        frames += [{"filename": kind, "line": 0, "name": name}] if name else []
    return {"frames": frames, OURS: _known({"phase": phase, "op": op, "source": source})}


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value is not None}

"""Whether a result came from a CPU, a real GPU or an emulated one, and what follows from that."""

from __future__ import annotations

from collections.abc import Iterable

from inspector.results.notices import Notice, notice
from inspector.results.schema import Environment, ProfileDocument
from inspector.results.sizes import format_size

SNAPSHOT = "snapshot"  # the `origin` of a run that was read from one of torch's memory snapshots


def is_from_snapshot(environment: Environment) -> bool:
    return environment.get("origin") == SNAPSHOT


def is_emulated(environment: Environment) -> bool:
    return bool(environment.get("emulated"))


def device_text(environment: Environment) -> str:
    device, gpu = environment.get("device"), environment.get("gpu_name")
    if is_from_snapshot(environment):
        emulated = environment.get("emulated")
        if device == "cpu":
            return "cpu (from a snapshot)"
        if emulated is None:
            return f"{device} (from a snapshot; not known to be real or emulated)"
        return f"{device} (from a snapshot; {'emulated' if emulated else 'real'} {gpu or 'GPU'})"
    if not gpu:
        return str(device)
    return f"{device} ({'emulated' if is_emulated(environment) else 'real'} {gpu})"


def rank_text(environment: Environment) -> str:
    """Which rank it is, as words to follow `device_text`."""
    if "ranks" not in environment:
        return ""
    played = "played as " if environment.get("played") else ""
    return f", {played}rank {environment.get('rank')} of {environment['ranks']}"


def origin_text(environments: Iterable[Environment]) -> str:
    """A sentence on where results were measured, or nothing if they do not say."""
    devices = dict.fromkeys(device_text(each) for each in environments if each)
    return f"Measured on {' and on '.join(devices)}." if devices else ""


def capacity_text(document: ProfileDocument) -> str:
    """A warning if the step would not fit the GPU, though its calls did, one at a time."""
    environment = document["environment"]
    total, context = (environment.get(f"gpu_{part}_bytes") for part in ("total", "context"))
    needed = document["resident_bytes"] + document["peak_bytes"]
    if not total or needed <= (room := int(total) - int(context or 0)):
        return ""
    return (
        f"This step does not fit the GPU: it needs {format_size(needed)} with its weights, and "
        f"there is room for {format_size(room)}."
    )


def cpu_notices(environment: Environment, allocating_ops: Iterable[str | None]) -> list[Notice]:
    """A notice of the ops for which a CPU's figures say least about a GPU's."""
    names = {op for op in allocating_ops if op}
    kinds = [kind for kind in ("dropout", "attention") if any(kind in name for name in names)]
    if environment["device"] != "cpu" or not kinds:
        return []
    return [notice("cpu_kernels", ops=" and ".join(kinds))]

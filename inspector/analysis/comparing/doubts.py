"""Why two results may differ though the model is the same."""

from __future__ import annotations

from inspector.analysis.comparing.sides import Side
from inspector.results.notices import Notice, notice
from inspector.results.provenance import is_from_snapshot
from inspector.results.random_paths import random_path_notices
from inspector.results.schema import ProfileDocument, RunDocument
from inspector.results.trace import Trace

# Of the machine at that moment, and with no effect on a byte count.
_INCIDENTAL = ("gpu_uuid", "gpu_total_bytes", "gpu_used_bytes", "paged_bytes", "even_peak_bytes")
# With these, a module can seem to hold less than it does.
_OF_COMPILING = {"origins_unrecorded", "origins_outside_graphs", "graph_pools"}
_PARTIAL = {
    "snapshot_without_history",
    "snapshot_incomplete",
    "snapshot_truncated",
    "snapshot_out_of_memory",
}


def doubts_about(before: Side, after: Side) -> list[Notice]:
    old, new = _setting(before.document), _setting(after.document)
    differences = [
        f"{key} was {old[key]} and is {new[key]}"
        for key in old
        if new.get(key) is not None and old[key] not in (None, new[key])
    ]
    doubts = []
    if differences:
        doubts.append(notice("environments_differ", differences="; ".join(differences)))
    random_paths: list[Notice] = []
    for name, side, other in (("earlier", before, after), ("later", after, before)):
        records = side.document["notice_codes"]
        doubts += (notice(r["code"], **r["fields"]) for r in records if r["code"] in _OF_COMPILING)
        if side.document["format"] == "inspector-profile":
            reasons = side.document["unmeasured"][:1]
            doubts += (notice("estimated_totals", side=name, unmeasured=x) for x in reasons)
            if side.document["meter"] == "process":
                doubts.append(notice("noisy_meter"))
            random_paths = random_path_notices(side.document) or random_paths
            continue
        codes = {each["code"] for each in records}
        if "block_raised" in codes:
            doubts.append(notice("run_cut_short", side=name))
        if codes & _PARTIAL:
            doubts.append(notice("snapshot_partial", side=name))
        if is_from_snapshot(side.document["environment"]):
            doubts.append(notice("snapshot_compared"))
        if side.trace and other.document["format"] == "inspector-profile":
            if _is_more_than_a_step(side.trace):
                doubts.append(notice("run_covers_more"))
            if old.get("device") == new.get("device") == "cuda":
                doubts.append(notice("run_in_blocks"))
    return list(dict.fromkeys(doubts + random_paths))


def _is_more_than_a_step(trace: Trace) -> bool:
    has_update = any(span.name == "optimizer" for span in trace.spans if span.kind == "phase")
    has_state = trace.by_category["gradient"][0] or trace.by_category["optimizer_state"].any()
    return bool(has_update or has_state or sum(map(bool, trace.held_by_forwards())) > 1)


def _setting(document: ProfileDocument | RunDocument) -> dict[str, object]:
    facts = {key: value for key, value in document["environment"].items() if key not in _INCIDENTAL}
    if str(facts.get("device")).startswith("cuda"):
        facts["device"] = "cuda"  # `gpu_name` tells if another index matters
    return {**facts, "meter": document.get("meter")}

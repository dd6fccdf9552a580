"""A job's memory across its devices and its ranks, as rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from inspector.results import schema
from inspector.results.errors import InspectorError, listed
from inspector.results.notices import add_notices, notice


def total_bytes(figures: Mapping[str, Any]) -> int:
    """The most that was alive, with what was there before."""
    return sum(figures["at_peak"].values())


def device_rows(document: schema.RunDocument) -> list[schema.DeviceRow]:
    first = {**document, "device": document["environment"]["device"]}
    devices: list[Any] = [first, *document["other_devices"]]
    return [
        schema.DeviceRow(
            device=each["device"],
            peak_bytes=total_bytes(each),
            reserved_bytes=each["reserved_bytes"],
            pinned_bytes=each.get("pinned_bytes"),
            at_peak=dict(each["at_peak"]),
        )
        for each in devices
    ]


def on_device(document: schema.RunDocument, device: str) -> schema.RunDocument:
    if device == document["environment"]["device"]:
        return document
    # These are known of the first device only.
    shared = {k: v for k, v in document.items() if k not in ("steps", "script")}
    shared |= {"leaks": [], "out_of_memory": None, "ranks": [], "other_devices": []}
    for record in document["other_devices"]:
        if record["device"] == device:
            facts = document["environment"].items()
            if device == "cpu":
                facts = {k: v for k, v in facts if not k.startswith(("gpu_", "nccl_"))}.items()
            is_emulated = device != "cpu" and document["environment"].get("emulated", False)
            environment = {**dict(facts), "device": device, "emulated": is_emulated}
            own = {k: v for k, v in record.items() if k not in ("device", "pinned_bytes")}
            return {**shared, **own, "environment": environment}  # type: ignore[typeddict-item]
    devices = listed((row["device"] for row in device_rows(document)), "and")
    raise InspectorError(f"This run has no figures for {device!r}. It has {devices}.")


def rank_row(document: schema.RunDocument) -> schema.RankRow:
    codes = {each["code"] for each in document["notice_codes"]}
    ending: schema.Ending = "raised" if "block_raised" in codes else "finished"
    ending = "out_of_memory" if "out_of_memory" in codes else ending
    return schema.RankRow(
        rank=int(document["environment"].get("rank") or 0),
        peak_bytes=total_bytes(document),
        reserved_bytes=document["reserved_bytes"],
        ending=document["script"]["ending"] if "script" in document else ending,
        stage=stage if isinstance(stage := document["environment"].get("stage"), int) else None,
        at_peak=dict(document["at_peak"]),
    )


def has_stages(document: schema.RunDocument) -> bool:
    """Whether its ranks are those of a pipeline."""
    return any(row["stage"] for row in document["ranks"])


def worst_rank(rows: Iterable[schema.RankRow]) -> int:
    """A rank that ran out of memory, or else the first with the highest peak."""
    worst = max(rows, key=lambda r: (r["ending"] == "out_of_memory", r["peak_bytes"], -r["rank"]))
    return worst["rank"]


def with_ranks(document: schema.RunDocument, rows: list[schema.RankRow]) -> schema.RunDocument:
    whole = document.copy()
    whole["ranks"] = sorted(rows, key=lambda row: row["rank"])
    ranks = int(document["environment"].get("ranks") or 1)
    if missing := set(range(ranks)) - {row["rank"] for row in rows}:
        add_notices(whole, [notice("missing_ranks", ranks=runs_of(missing))])
    else:
        whole["not_reached"] = [each for each in whole["not_reached"] if each != "other_ranks"]
    return whole


def runs_of(numbers: Iterable[int]) -> str:
    """Numbers as ranges, such as "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(map(str, run)) for run in runs)

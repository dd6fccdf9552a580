"""A snapshot's plain data as the records of each device."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from inspector.loading.snapshots.stacks import Stack, frame_of, stack_of
from inspector.results.schema import Environment, Phase
from inspector.results.trace import CATEGORIES
from inspector.simulation.allocator import Allocator

# The key of what our own export adds to the whole, and to each entry and block.
OURS = "inspector"


class HistoryEntry(NamedTuple):
    action: str
    address: int
    size: int  # as requested
    stream: int | None
    stack: Stack
    category: str | None  # if the file states one


class FinalBlock(NamedTuple):
    size: int
    is_allocated: bool  # or else freed, and waiting for another stream
    stream: int | None
    stack: Stack
    category: str | None


@dataclass
class DeviceRecord:
    """The history, and the state at its end. Segments and blocks are by address."""

    history: list[HistoryEntry] = field(default_factory=list)
    segments: dict[int, int] = field(default_factory=dict)  # sizes; none is expandable
    blocks: dict[int, FinalBlock] = field(default_factory=dict)
    reserved_bytes: int = 0


class SnapshotRecord(NamedTuple):
    devices: dict[int, DeviceRecord]
    allocator: Allocator
    is_emulated: bool  # False if the frames do not tell
    exported: Environment | None  # of the run that it was exported from


def records_of(data: dict[str, Any]) -> SnapshotRecord:
    frames = [frame_of(*each) for each in data["frames"]]
    stacks = [stack_of([frames[number] for number in each]) for each in data["stacks"]]
    devices: dict[int, DeviceRecord] = collections.defaultdict(DeviceRecord)
    for segment in data["segments"]:
        _add_segment(devices[segment.get("device", 0)], segment, stacks)
    for index, history in enumerate(data.get("device_traces", ())):
        for entry in (each for each in history if each["action"]):
            facts = entry["action"], entry["addr"], entry["size"], entry.get("stream")
            devices[index].history.append(HistoryEntry(*facts, *_origin(entry, stacks)))
    return SnapshotRecord(
        dict(devices),
        _allocator(data.get("allocator_settings", {})),
        any(frame.sign == "emulation" for frame in frames),
        {"emulated": None, **data[OURS]} if OURS in data else None,
    )


def _add_segment(device: DeviceRecord, segment: dict[str, Any], stacks: list[Stack]) -> None:
    address = segment["address"]
    device.reserved_bytes += segment["total_size"]
    if not segment.get("is_expandable"):
        device.segments[address] = segment["total_size"]
    for block in segment["blocks"]:
        if block["state"] != "inactive":
            facts = block["size"], block["state"] == "active_allocated", segment.get("stream")
            device.blocks[address] = FinalBlock(*facts, *_origin(block, stacks))
        address += block["size"]


def _origin(record: dict[str, Any], stacks: list[Stack]) -> tuple[Stack, str | None]:
    """The stack of an entry or a block, and its category if the file states one."""
    category = record.get("category")
    stack = stacks[record["frames"]] if "frames" in record else Stack()
    if (place := record.get(OURS)) is not None:
        phase = place.get("phase") if place.get("phase") in get_args(Phase) else None
        stack = Stack(phase, place.get("op"), place.get("source"), is_empty=False)
    return stack, category if category in (*CATEGORIES, "unknown") else None


def _allocator(settings: dict[str, Any]) -> Allocator:
    divisions = settings.get("roundup_power2_divisions", {})
    return Allocator(
        roundup_divisions=tuple(divisions.get(str(2**power), 0) for power in range(16)),
        expandable_segments=settings.get("expandable_segments", False),
        max_split_bytes=settings.get("max_split_size"),
    )

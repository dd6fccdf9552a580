"""A snapshot's unpickled data as checked records. Nothing after this sees a stranger's values."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from inspector.loading.snapshots.stacks import SnapshotFrame, Stack, frame_of, stack_of
from inspector.loading.snapshots.unpickling import UnreadableError
from inspector.results.schema import Environment, Phase
from inspector.results.trace import CATEGORIES
from inspector.simulation.allocator import Allocator

# The key of what our own export adds to the whole, and to each entry and block.
OURS = "inspector"

MAX_FRAMES = 200_000
_MAX_CHARACTERS = 400
_MAX_DEVICES = 1024
_LIMIT = 2**64
_ACTIONS = (
    *("alloc", "free_requested", "free_completed", "oom"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap"),
)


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


def checked(data: Any) -> SnapshotRecord:
    if isinstance(data, list) and data:  # from torch.cuda.memory_snapshot()
        data = {"segments": data}
    if not isinstance(data, dict) or "segments" not in data:
        raise UnreadableError("it is a pickle of something else, with no 'segments'")
    reader = _Reader()
    for segment, where in reader.records(data["segments"], "segments"):
        reader.add_segment(segment, where)
    histories = _list(data.get("device_traces", []), "device_traces")
    if len(histories) > _MAX_DEVICES:
        raise UnreadableError(f"it has more than {_MAX_DEVICES:,} devices")
    for index, history in enumerate(histories):
        for entry, where in reader.records(history, f"device_traces[{index}]"):
            reader.add_entry(index, entry, where)
    return SnapshotRecord(
        dict(reader.devices),
        _allocator(data.get("allocator_settings", {})),
        any(frame.sign == "emulation" for frame in reader.distinct_frames.values()),
        _exported(data[OURS]) if OURS in data else None,
    )


class _Reader:
    """A pickle can use one object in many places. Frames are read once, and the rest may not."""

    def __init__(self) -> None:
        self.devices: dict[int, DeviceRecord] = collections.defaultdict(DeviceRecord)
        self.distinct_frames: dict[tuple[str, int, str], SnapshotFrame] = {}
        self._frames: dict[int, SnapshotFrame] = {}  # the rest are by id
        self._lists: dict[int, Stack] = {}
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._seen: set[int] = set()

    def records(self, items: Any, where: str) -> Iterator[tuple[dict[str, Any], str]]:
        for index, item in enumerate(_list(items, where)):
            place = f"{where}[{index}]"
            if id(_dict(item, place)) in self._seen:
                raise UnreadableError(f"{place} is the same object as an earlier one")
            self._seen.add(id(item))
            yield item, place

    def add_segment(self, segment: dict[str, Any], where: str) -> None:
        index = _number(segment, "device", where, default=0)
        if index >= _MAX_DEVICES:
            raise UnreadableError(f"it has more than {_MAX_DEVICES:,} devices")
        device = self.devices[index]
        address, size = _number(segment, "address", where), _number(segment, "total_size", where)
        device.reserved_bytes += size
        if not segment.get("is_expandable"):
            device.segments[address] = size
        for block, place in self.records(segment.get("blocks"), f"{where}.blocks"):
            size, state = _number(block, "size", place), _text(block, "state", place)
            if state != "inactive":
                device.blocks[address] = FinalBlock(
                    size,
                    state == "active_allocated",
                    _stream(segment),
                    self._stack(_with_frames(block, place), place),
                    _category(block),
                )
            address += size

    def add_entry(self, index: int, entry: dict[str, Any], where: str) -> None:
        if (action := _text(entry, "action", where)) in _ACTIONS:
            address = 0 if action == "oom" else _number(entry, "addr", where)
            size, stack = _number(entry, "size", where), self._stack(entry, where)
            self.devices[index].history.append(
                HistoryEntry(action, address, size, _stream(entry), stack, _category(entry))
            )

    def _stack(self, record: dict[str, Any], where: str) -> Stack:
        if OURS in record:
            return _stated_stack(_dict(record[OURS], where), where)
        if not (frames := record.get("frames")):
            return Stack()
        if id(frames) not in self._lists:
            where = f"{where}.frames"
            if (key := tuple(map(id, _list(frames, where)))) not in self._stacks:
                self._stacks[key] = stack_of([self._frame(each, where) for each in frames])
            self._lists[id(frames)] = self._stacks[key]
        return self._lists[id(frames)]

    def _frame(self, frame: Any, where: str) -> SnapshotFrame:
        if id(frame) not in self._frames:
            line = _dict(frame, where).get("line")
            key = (
                _text(frame, "filename", where, keep_end=True),
                line if type(line) is int and 0 < line < 2**31 else 0,
                _text(frame, "name", where),
            )
            if key not in self.distinct_frames:
                if len(self.distinct_frames) == MAX_FRAMES:
                    raise UnreadableError(f"it has more than {MAX_FRAMES:,} different frames")
                self.distinct_frames[key] = frame_of(*key)
            self._frames[id(frame)] = self.distinct_frames[key]
        return self._frames[id(frame)]


def _with_frames(block: dict[str, Any], where: str) -> dict[str, Any]:
    """Up to torch 2.0, a block's frames are in the first item of its `history`."""
    if "frames" in block or not block.get("history"):
        return block
    return _dict(_list(block["history"], f"{where}.history")[0], f"{where}.history")


def _stated_stack(place: dict[str, Any], where: str) -> Stack:
    phase = place.get("phase")
    op, source = (_text(place, key, where) if key in place else None for key in ("op", "source"))
    return Stack(phase if phase in get_args(Phase) else None, op, source, is_empty=False)


def _exported(facts: Any) -> Environment:
    emulated = _dict(facts, OURS).get("emulated")
    texts = {key: _text(facts, key, OURS) for key in ("device", "gpu_name") if key in facts}
    return {**texts, "emulated": emulated if isinstance(emulated, bool) else None}


def _allocator(settings: Any) -> Allocator:
    where = "allocator_settings"
    divisions = _dict(_dict(settings, where).get("roundup_power2_divisions", {}), where)
    counts = tuple(_number(divisions, str(2**power), where, default=0) for power in range(16))
    split = settings.get("max_split_size")
    return Allocator(
        roundup_divisions=counts,
        expandable_segments=bool(settings.get("expandable_segments")),
        max_split_bytes=split if type(split) is int and split > 0 else None,
    )


def _category(record: dict[str, Any]) -> str | None:
    category = record.get("category")
    return category if category in (*CATEGORIES, "unknown") else None


def _stream(record: dict[str, Any]) -> int | None:
    stream = record.get("stream")
    return stream if type(stream) is int and 0 <= stream < _LIMIT else None


def _list(value: Any, where: str) -> list[Any]:
    if not isinstance(value, list):
        raise UnreadableError(f"{where} is not a list")
    return value


def _dict(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UnreadableError(f"{where} is not a dict")
    return value


def _number(record: dict[str, Any], key: str, where: str, default: int | None = None) -> int:
    value = record.get(key, default)
    if type(value) is not int or not 0 <= value < _LIMIT:
        raise UnreadableError(f"{where} has no valid {key!r}")
    return value


def _text(record: dict[str, Any], key: str, where: str, keep_end: bool = False) -> str:
    """Short, and with nothing that a terminal would act on."""
    if not isinstance(text := record.get(key), str):
        raise UnreadableError(f"{where} has no valid {key!r}")
    return printable(text[-_MAX_CHARACTERS:] if keep_end else text[:_MAX_CHARACTERS])


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)

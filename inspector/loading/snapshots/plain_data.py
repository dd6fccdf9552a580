"""A program that turns a snapshot's pickle, on stdin, into checked JSON, on stdout.

It has a process of its own, because a pickle does harm without naming any class: a few bytes can
take gigabytes, overflow the C stack, or hash a tuple without end. It imports nothing of ours, so
that it starts quickly.

A pickle can use one object in many places, and JSON cannot. So each distinct frame and stack is
written once, and `frames` becomes a stack's number. Nothing else that is large may be shared.
"""

import faulthandler
import io
import json
import pickle
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, NotRequired

import pydantic
from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, OnErrorOmit, WrapValidator
from typing_extensions import TypedDict

MAX_FRAMES = 200_000
_MAX_CHARACTERS = 400
_MAX_DEVICES = 1024
_ACTIONS = (
    *("alloc", "free_requested", "free_completed", "oom"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap"),
)


class UnreadableError(Exception):
    """Its text completes "Cannot read FILE as a memory snapshot: "."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(
            "it refers to a Python class or function, which could run code, and a snapshot has "
            "only plain data. Nothing in it was run"
        )


def printable(text: str) -> str:
    """The text without anything that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _cut(part: slice) -> BeforeValidator:
    return BeforeValidator(lambda text: printable(text[part]) if isinstance(text, str) else text)


class _Seen:
    """What one validation has met. The unpickled data outlives it, so an id stays unique."""

    def __init__(self) -> None:
        self.records: set[int] = set()
        self.frames: dict[tuple[str, int, str], int] = {}  # these two give numbers
        self.stacks: dict[tuple[int, ...], int] = {}
        self.frame_ids: dict[int, int] = {}
        self.stack_ids: dict[object, int] = {}  # by a list's id, and by the ids of its frames


def _unshared(record: Any, info: Any) -> Any:
    if id(record) in info.context.records:
        raise ValueError("it is the same object as an earlier one")
    info.context.records.add(id(record))
    return record


def _frame_number(frame: Any, validate: Callable[[Any], Any], info: Any) -> int:
    seen: _Seen = info.context
    if id(frame) not in seen.frame_ids:
        valid = validate(frame)
        key = valid["filename"], valid.get("line", 0), valid["name"]
        seen.frame_ids[id(frame)] = seen.frames.setdefault(key, len(seen.frames))
        if len(seen.frames) > MAX_FRAMES:
            raise UnreadableError(f"it has more than {MAX_FRAMES:,} different frames")
    return seen.frame_ids[id(frame)]


def _stack_number(frames: Any, validate: Callable[[Any], Any], info: Any) -> int:
    seen: _Seen = info.context
    if id(frames) not in seen.stack_ids:
        key = tuple(map(id, frames)) if isinstance(frames, list) else None
        if key is None or key not in seen.stack_ids:
            stack = tuple(validate(frames or []))
            seen.stack_ids[key] = seen.stacks.setdefault(stack, len(seen.stacks))
        seen.stack_ids[id(frames)] = seen.stack_ids[key]
    return seen.stack_ids[id(frames)]


def _known_action(entry: Any) -> Any:
    """The entry, with the fields that its action lacks. One that we do not replay is blanked."""
    action = entry.get("action") if isinstance(entry, dict) else None
    if isinstance(action, str) and action not in _ACTIONS:
        return {"action": "", "addr": 0, "size": 0}
    return {**entry, "addr": 0} if action == "oom" else entry


_Number = Annotated[int, Field(ge=0, lt=2**64)]
_Text = Annotated[str, _cut(slice(_MAX_CHARACTERS))]
_UNSHARED = BeforeValidator(_unshared)


class _Frame(TypedDict):
    filename: Annotated[str, _cut(slice(-_MAX_CHARACTERS, None))]
    line: NotRequired[OnErrorOmit[Annotated[int, Field(gt=0, lt=2**31)]]]
    name: _Text


class _Place(TypedDict, total=False):
    phase: OnErrorOmit[_Text]
    op: _Text
    source: _Text


class _Allocation(TypedDict):
    size: _Number
    category: NotRequired[OnErrorOmit[_Text]]
    inspector: NotRequired[_Place]  # from our own export
    frames: NotRequired[
        Annotated[
            list[Annotated[_Frame, WrapValidator(_frame_number)]],
            WrapValidator(_stack_number),
            # Up to torch 2.0, a block's frames are in the first item of its history.
            Field(validation_alias=AliasChoices("frames", AliasPath("history", 0, "frames"))),
        ]
    ]


class _Entry(_Allocation):
    action: str
    addr: _Number
    stream: NotRequired[OnErrorOmit[_Number]]


class _Block(_Allocation):
    state: _Text


class _Segment(TypedDict):
    device: NotRequired[Annotated[int, Field(ge=0, lt=_MAX_DEVICES)]]
    address: _Number
    total_size: _Number
    stream: NotRequired[OnErrorOmit[_Number]]
    is_expandable: NotRequired[OnErrorOmit[bool]]
    blocks: list[Annotated[_Block, _UNSHARED]]


class _Settings(TypedDict, total=False):
    roundup_power2_divisions: dict[_Text, _Number]
    expandable_segments: OnErrorOmit[bool]
    max_split_size: OnErrorOmit[Annotated[_Number, Field(gt=0)]]


class _Export(TypedDict, total=False):
    device: _Text
    gpu_name: _Text
    emulated: OnErrorOmit[bool]


_History = list[Annotated[_Entry, BeforeValidator(_known_action), _UNSHARED]]


class _Snapshot(TypedDict):
    segments: list[Annotated[_Segment, _UNSHARED]]
    device_traces: NotRequired[Annotated[list[_History], Field(max_length=_MAX_DEVICES)]]
    allocator_settings: NotRequired[_Settings]
    inspector: NotRequired[_Export]


def plain_data(content: bytes) -> dict[str, Any]:
    try:
        data = _Unpickler(io.BytesIO(content)).load()
    except UnreadableError:
        raise
    except Exception as error:  # the unpickler raises nearly any kind
        raise UnreadableError("it is cut off or damaged") from error
    if isinstance(data, list) and data:  # from torch.cuda.memory_snapshot()
        data = {"segments": data}
    if not isinstance(data, dict) or "segments" not in data:
        raise UnreadableError("it is a pickle of something else, with no 'segments'")
    seen = _Seen()
    try:
        valid = pydantic.TypeAdapter(_Snapshot).validate_python(data, strict=True, context=seen)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = printable(".".join(map(str, first["loc"]))[:_MAX_CHARACTERS])
        raise UnreadableError(f"it is damaged at {place}: {first['msg']}") from None
    return {**valid, "frames": list(seen.frames), "stacks": list(seen.stacks)}


if __name__ == "__main__":
    # This timer needs no GIL, and also ends us if the parent is gone.
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    try:
        sys.stdout.write(json.dumps(plain_data(sys.stdin.buffer.read())))
    except UnreadableError as error:
        sys.stdout.write(json.dumps({"refusal": str(error)}))

"""Reading a stranger's pickle as plain data.

`pickle.Unpickler` is not safe for that even if it refuses every global: a few bytes can make it
allocate gigabytes for its memo, or hash a tuple whose parts are shared or nested without end. So
this reads the few opcodes that data needs, takes only text as a key, and counts what it makes.
"""

from __future__ import annotations

import gzip
import io
import re
import struct
import zlib
from pathlib import Path
from typing import Any

from inspector.results.sizes import format_size

MAX_BYTES = 512 * 2**20
# A value takes up to about 40 bytes of memory. A container counts as several, and a reference in a
# list of references as a part of one.
MAX_VALUES = 50_000_000
_CONTAINER, _REFERENCES_PER_VALUE = 5, 4
_MAX_DEPTH = 32

_GZIP, _PROTOCOL = b"\x1f\x8b", b"\x80"
_SUFFIXES = {".pickle", ".pkl"}

_MARK, _STOP, _EMPTY_LIST, _EMPTY_DICT, _APPEND, _APPENDS, _SET_ITEM, _SET_ITEMS = b"(.]}aesu"
_GET, _LONG_GET, _PUT, _LONG_PUT, _MEMOIZE, _TUPLE, _LONG = b"hjqr\x94t\x8a"
_INDEX = struct.Struct("<I")
_NUMBERS = {
    ord(code): struct.Struct(layout)
    for code, layout in {"K": "B", "M": "<H", "J": "<i", "G": ">d"}.items()
}
_TEXT_LENGTHS = {0x8C: struct.Struct("B"), ord("X"): _INDEX, 0x8D: struct.Struct("<Q")}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_SHORT_TUPLES = {0x85: 1, 0x86: 2, 0x87: 3}
_HEADERS = {0x80: 1, 0x95: 8}  # the protocol and a frame's length, by the bytes to skip
_CODE = b"c\x93iobR\x81\x92\x82\x83\x84PQ"  # these name, call or fill in an object
# Most of a snapshot is lists of frames that it has had before.
_REFERENCES = re.compile(rb"(?:h.|j....){8,1000}e", re.DOTALL)


class UnreadableError(Exception):
    """Its text completes "Cannot read FILE as a memory snapshot: "."""


def is_pickle(path: Path) -> bool:
    """By its first bytes. A name decides only for a file that is not JSON either."""
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        with _opened(path) as file:
            start = file.read(64)
    except (OSError, EOFError, zlib.error):
        start = b""
    is_named = not _SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:])
    return start.startswith(_PROTOCOL) or (is_named and not start.lstrip().startswith(b"{"))


def read_pickle(path: Path) -> Any:
    try:
        with _opened(path) as file:
            data = bytearray()
            while len(data) <= MAX_BYTES and (part := file.read(2**20)):
                data += part
    except EOFError as error:
        raise UnreadableError("it is cut off") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnreadableError(f"its compression is damaged ({error})") from error
    except OSError as error:
        raise UnreadableError(str(error.strerror)) from error
    if len(data) > MAX_BYTES:
        raise UnreadableError(f"it unpacks to more than the limit of {format_size(MAX_BYTES)}")
    if not data.startswith(_PROTOCOL):
        raise UnreadableError(
            "it is not a pickle of protocol 2 or later" if data else "it is empty"
        )
    return _unpickled(data)


def _opened(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP
    return gzip.open(path) if is_compressed else path.open("rb")


def _unpickled(data: bytearray) -> Any:
    """One function, with the commonest opcodes first, because it runs millions of times."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each open mark
    memo: list[Any] = []
    known_lists: dict[bytes, list[Any]] = {}
    at = values = code = 0
    try:
        while values <= MAX_VALUES:
            code = data[at]
            at += 1
            values += 1
            if code == _GET:
                stack.append(memo[data[at]])
                at += 1
            elif code == _LONG_GET:
                stack.append(memo[_INDEX.unpack_from(data, at)[0]])
                at += 4
            elif code == _MEMOIZE:
                memo.append(stack[-1])
            elif code in _NUMBERS:
                stack += _NUMBERS[code].unpack_from(data, at)
                at += _NUMBERS[code].size
            elif code == _LONG:
                start, at = at + 1, at + 1 + data[at]
                stack.append(int.from_bytes(data[start:at], "little", signed=True))
            elif code == _MARK:
                if found := _REFERENCES.match(data, at):
                    if (items := known_lists.get(key := bytes(found[0]))) is None:
                        items = known_lists[key] = _referred(key, memo)
                        values += len(items)
                    _top(stack, list).extend(items)
                    at, values = found.end(), values + len(items) // _REFERENCES_PER_VALUE
                    continue
                outer.append(stack)
                stack = []
                if len(outer) > _MAX_DEPTH:
                    raise UnreadableError("it is nested more deeply than any snapshot")
            elif code in (_EMPTY_DICT, _EMPTY_LIST):
                stack.append({} if code == _EMPTY_DICT else [])
                values += _CONTAINER
            elif code == _SET_ITEMS:
                items, stack = stack, outer.pop()
                _set_items(_top(stack, dict), items)
            elif code in _TEXT_LENGTHS:
                start = at + _TEXT_LENGTHS[code].size
                at = start + _TEXT_LENGTHS[code].unpack_from(data, at)[0]
                stack.append(data[start:at].decode(errors="replace"))
            elif code == _APPENDS:
                items, stack = stack, outer.pop()
                _top(stack, list).extend(items)
            elif code == _APPEND:
                item = stack.pop()
                _top(stack, list).append(item)
            elif code == _SET_ITEM:
                items = [stack.pop(-2), stack.pop()]
                _set_items(_top(stack, dict), items)
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in _SHORT_TUPLES:
                stack.append(tuple(stack.pop(-n) for n in range(_SHORT_TUPLES[code], 0, -1)))
                values += 1
            elif code == _TUPLE:
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            elif code in (_PUT, _LONG_PUT):
                start, at = at, at + (1 if code == _PUT else 4)
                if int.from_bytes(data[start:at], "little") != len(memo):
                    raise ValueError  # picklers number what they remember in order
                memo.append(stack[-1])
            elif code in _HEADERS:
                at += _HEADERS[code]
            elif code == _STOP:
                (result,) = stack
                return result
            elif code in _CODE:
                raise UnreadableError(
                    "it refers to a Python class or function, which could run code, and a snapshot "
                    "has only plain data. Nothing in it was run"
                )
            else:
                raise UnreadableError(f"byte {at - 1:,} begins nothing that a snapshot contains")
    except (IndexError, ValueError, struct.error) as error:
        is_cut = isinstance(error, struct.error) or (at >= len(data) and code != _STOP)
        reason = "it is cut off" if is_cut else f"it is damaged near byte {at:,}"
        raise UnreadableError(reason) from error
    raise UnreadableError(f"it unpacks to more than the limit of {MAX_VALUES:,} values")


def _referred(codes: bytes, memo: list[Any]) -> list[Any]:
    found = re.findall(rb"h.|j....", codes, re.DOTALL)
    return [memo[int.from_bytes(each[1:], "little")] for each in found]


def _top(stack: list[Any], kind: type) -> Any:
    if type(stack[-1]) is not kind:
        raise ValueError
    return stack[-1]


def _set_items(target: dict[str, Any], items: list[Any]) -> None:
    """Other keys are left out: no field has one, and their hashes can be made slow."""
    for key, value in zip(items[::2], items[1::2], strict=True):
        if type(key) is str and len(key) < 100:
            target[key] = value

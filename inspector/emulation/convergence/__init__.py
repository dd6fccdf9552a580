"""Ending the loops that wait for made-up values to converge, which they never do.

The source tells whether a value that is being read has a say in the end of a running loop. That
loop is then traced. If a counter of its own nears a limit, it is left alone. If not, it gets other
values after a few rounds, until one ends it.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from inspector.emulation import caveats
from inspector.emulation.convergence import attempts
from inspector.emulation.convergence.rounds import PATIENCE, History, Rounds, optimizer_steps
from inspector.emulation.convergence.tracing import FrameTracer
from inspector.emulation.decisions import Read, Site, caller_of, reading_frames, site_of, taint_of
from inspector.emulation.decisions.exits import WaitingLoop, is_nested, passing_value, waiting_loops
from inspector.emulation.values.supplied import ValueOrigin
from inspector.torch_compat.compiler import is_resumed


class _Reader(NamedTuple):
    loops: list[WaitingLoop]
    passing: bool | None  # the value that passes the check that is reading
    codes: list[CodeType]  # kept, so that no id in a site is used again


_READERS: dict[Site, _Reader] = {}
_HISTORIES: dict[tuple[CodeType, int], History] = collections.defaultdict(History)
atexit.register(_READERS.clear)  # as in decisions/
atexit.register(_HISTORIES.clear)


def steered(read: Read, values: Tensor, origin: ValueOrigin) -> Tensor:
    """The made-up values that the program is reading, or others if a loop needs them to end.

    Raises:
        InspectorError: A loop cannot be ended.
    """
    if not (frames := reading_frames()):
        return values
    if (site := site_of(read, frames)) not in _READERS:
        _READERS[site] = _reader(read, frames)
    loops, passing, _ = _READERS[site]
    if passing is not None and bool(values) != passing and (waited := _latest_wait(frames)):
        waited.was_changed = True
        caveats.current().note_ended_loop(waited.line, grows=False)
        return torch.tensor(passing)
    is_choice = origin is ValueOrigin.ROUTING and read is not Read.FLOATS
    for loop in loops:
        if is_choice and loop.source.is_library:  # it generates, and has a limit of its own
            continue
        if not (is_choice or loop.other_exits) and _has_recursed(frames[loop.depth :]):
            line = loop.source.line_of(loop.node)
            caveats.current().note_ended_loop(line, grows=torch.is_grad_enabled())
            return attempts.changed(values, 0, 0)
        if rounds := _rounds_of(loop, frames[loop.depth], site):
            place = rounds.note_read(loop, site, is_choice)
            if rounds.attempt is not None and not is_choice:
                rounds.was_changed = True
                _note_attempt(loop, frames[loop.depth], rounds.attempt)
                return attempts.changed(values, rounds.attempt, place)
    return values


def steered_count(count: int, most: int, origin: ValueOrigin) -> int:
    """As `steered`, for the number of elements that a mask selects: all of them, or none."""
    has_any = torch.tensor(count > 0)
    other = steered(Read.COUNT, has_any, origin)
    return count if other is has_any else most if other else 0


def _reader(read: Read, frames: list[FrameType]) -> _Reader:
    callers, loops = [caller_of(frame) for frame in frames], []
    with contextlib.suppress(RecursionError):  # as from a generated expression
        loops = waiting_loops(callers, taint_of(read))
    passing = passing_value(callers[0]) if callers[0] and read is Read.TRUTH else None
    return _Reader(loops, passing, [each.f_code for each in frames])


def _has_recursed(frames: list[FrameType]) -> bool:
    """Whether a compiled loop has had its rounds. Each is a new frame, inside the one before."""
    return len(frames) >= PATIENCE and all(map(is_resumed, frames[:PATIENCE]))


def _latest_wait(frames: list[FrameType]) -> Rounds | None:
    """A solver's checks of itself would fail on values that do not follow from each other."""
    tracers = (each.f_trace for each in frames if isinstance(each.f_trace, FrameTracer))
    latest = (tracer.notes.get(Rounds) for tracer in tracers)
    return next((each for each in latest if each and not each.has_advanced), None)


def _rounds_of(loop: WaitingLoop, frame: FrameType, site: Site) -> Rounds | None:
    """The record of this run of the loop, unless it is being left alone."""
    history = _HISTORIES[frame.f_code, loop.node.lineno]
    if history.unwatched_reads > 0:
        history.unwatched_reads -= 1
        return None
    tracer = FrameTracer.of(frame)
    if not isinstance(rounds := tracer.followers.get(loop.node.lineno), Rounds):
        rounds = tracer.notes[Rounds] = Rounds(loop, frame.f_code, history, site)
        tracer.add(loop.node.lineno, rounds)
        if site in history.ending_at_once:
            rounds.attempt = _repeating(loop, frame).notes.get(_key(loop))
    return rounds


def _note_attempt(loop: WaitingLoop, frame: FrameType, attempt: int) -> None:
    """A solver enters its loop for each of many outputs, and mostly has nothing left to do.

    So a loop that can end without a round does so from now on, until its caller returns.
    """
    if _HISTORIES[frame.f_code, loop.node.lineno].ending_at_once:
        _repeating(loop, frame).notes[_key(loop)] = attempt


def _repeating(loop: WaitingLoop, frame: FrameType) -> FrameTracer:
    return FrameTracer.of(frame if is_nested(loop) else frame.f_back or frame)


def _key(loop: WaitingLoop) -> tuple[str, int, int]:
    return loop.source.filename, loop.node.lineno, optimizer_steps().count

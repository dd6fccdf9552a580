"""Watching a user's script, unchanged: its steps, its peak, its leaks, and its failure.

Torch is not imported before the script does so, because a script may first set variables for it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from inspector.engines.observe.script import Script, Stopped, Terminated
from inspector.jobs.placement import Placement
from inspector.patching.imports import when_imported

if TYPE_CHECKING:
    from inspector.engines.observe.session import Session
    from inspector.results.run import Run


class WatchOutcome(NamedTuple):
    run: Run | None  # None if the script used no tensor
    error: BaseException | None  # the script's own, also `SystemExit`
    was_stopped: bool  # by us, after enough steps


def watch(
    script: Script,
    steps: int | None,
    played: Placement | None,
    abort: Callable[[WatchOutcome], None],
    may_unwind: bool = True,
) -> WatchOutcome:
    """Run a script for so many `steps`, or to its end if that is None.

    `abort` ends the process if the script will not stop. Unless it `may_unwind`, nothing is raised
    in it, so that no `finally` block saves anything: `abort` stops it, and SIGTERM just kills it.
    """
    sessions: list[Session] = []
    process, streams = os.getpid(), (sys.stdout, sys.stderr)

    def begin(_: object) -> None:
        from inspector.engines.observe.session import Session

        if threading.current_thread() is threading.main_thread() and os.getpid() == process:
            sessions.append(Session(script.name, steps, played, stop, may_unwind))
            sessions[0].begin()

    def stop() -> None:
        abort(end(Stopped()))

    def end(error: BaseException | None) -> WatchOutcome:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        sys.stdout, sys.stderr = streams
        run = sessions[0].end(error) if sessions else None
        if sessions and sessions[0].has_stopped_script:
            return WatchOutcome(run, None, True)
        return WatchOutcome(run, error, False)

    if may_unwind and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate_only(process))
    if played:
        os.environ.update(played.variables())
    when_imported("torch", begin)
    error = script.run()
    if os.getpid() != process:  # the script has forked, and this is the child
        raise error or SystemExit
    return end(error)


def _terminate_only(process: int) -> Callable[[int, object], None]:
    def handler(number: int, frame: object) -> None:
        if os.getpid() == process:
            raise Terminated
        signal.signal(number, signal.SIG_DFL)  # a pool ends its workers in this way
        signal.raise_signal(number)

    return handler

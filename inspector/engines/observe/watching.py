"""Watching a user's script or command, unchanged: its steps, its peak, its leaks, and its failure.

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

from inspector import sandbox
from inspector.engines.observe import deaths, failures
from inspector.engines.observe.journal import Journal
from inspector.engines.observe.script import Stopped, without_our_frames
from inspector.engines.observe.setup import SetupNotes, start_noting
from inspector.jobs.launching.following import Following
from inspector.jobs.placement import Placement
from inspector.patching.imports import when_imported

if TYPE_CHECKING:
    from inspector.engines.observe.session import Session
    from inspector.results.run import Run


class WatchOutcome(NamedTuple):
    run: Run | None  # None if the script used no tensor
    error: BaseException | None = None  # the script's own, also `SystemExit`
    was_stopped: bool = False  # by us, after enough steps
    notes: tuple[str, ...] = ()


class ProcessWatcher:
    """Watches this process from when it imports torch.

    `abort` gets the outcome and ends the process, if the script will not stop or dies suddenly.
    Unless it `may_unwind`, enough steps raise nothing, so that no `finally` block saves anything.
    """

    def __init__(
        self,
        name: str,
        following: Following,
        played: Placement | None,
        abort: Callable[[WatchOutcome], object],
        may_unwind: bool,
    ) -> None:
        self._name, self._following, self._played = name, following, played
        self._abort, self._may_unwind = abort, may_unwind
        self._process, self._streams = os.getpid(), (sys.stdout, sys.stderr)
        self.journal = Journal(following.folder, name)
        self._session: Session | None = None
        self._setup: SetupNotes | None = None
        self._has_ended = False

    @property
    def is_on(self) -> bool:
        """It is not after the end, nor in a forked child."""
        return os.getpid() == self._process and not self._has_ended

    @property
    def has_begun(self) -> bool:
        return self._session is not None

    def install(self) -> None:
        if self._following.is_trial:
            self._setup = start_noting()
        when_imported("torch", self._begin)

    def _begin(self, _: object) -> None:
        if not self.is_on or threading.current_thread() is not threading.main_thread():
            return
        try:
            from inspector.engines.observe.session import Session
        except ModuleNotFoundError as error:
            self._following.refuse(
                f"{self._name} runs in {sys.executable}, which lacks {error.name}. Install "
                "Inspector in that environment too."
            )
        if not sandbox.is_unenforced():
            deaths.raise_on_signals()
        deaths.on_sudden_end(self.abort)
        self._session = Session(
            self._name,
            self._following,
            self._played,
            self.journal,
            lambda: self.abort(Stopped()),
            self._may_unwind,
        )
        self._session.begin()

    def abort(self, error: BaseException | None) -> None:
        if self.is_on:
            self._abort(self.end(error))

    def leave(self) -> None:
        """End without a result, and give the process its own streams again."""
        self._has_ended = True
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        sys.stdout, sys.stderr = self._streams

    def end(self, error: BaseException | None) -> WatchOutcome:
        self.leave()
        run = self._session.end(error and without_our_frames(error)) if self._session else None
        if run and self._setup:
            from inspector.results.result import document_of

            document_of(run)["script"]["setup"] = self._setup.finished()
        if self._session:
            from inspector.engines.observe import other_ranks

            if other_ranks.is_beside_another():
                other_ranks.hand_over(run, error, self._session, self._following.extent)
            run, failure = other_ranks.with_other_ranks(run, self._session, self._following.rank)
            if failure:
                return failure._replace(run=run)
        if self._session and self._session.has_stopped_script:
            return WatchOutcome(run, None, True)
        return WatchOutcome(run, error, False, failures.notes_on(error))


def ignore_signals() -> None:
    """From here on there is only the result to hand over, and a launcher may repeat a signal."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, *deaths.ENDING_SIGNALS):
            signal.signal(number, signal.SIG_IGN)

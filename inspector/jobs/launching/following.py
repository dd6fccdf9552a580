"""What the processes of a watched command share: its settings, and a folder for their reports.

The `root` is the process of `inspector watch`. Every Python below it is followed, until one trains.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from inspector.jobs.job import DEFAULT_IMBALANCE
from inspector.jobs.placement import Placement
from inspector.jobs.process import exit_unwatched

VARIABLE = "INSPECTOR_WATCH"
SHELLS = ("sh", "bash", "zsh", "dash")
_PLAYED = "INSPECTOR_PLAYED_RANK"
# It tells the root of a final report. A process that does not expect it ignores it.
NOTIFY = getattr(signal, "SIGURG", None)


class Report(NamedTuple):
    """How one process has ended."""

    pid: int
    run: Any = None  # its document, unless it used no tensor
    is_final: bool = False  # the command goes no further
    error: str | None = None  # Inspector's own
    failure: str | None = None  # the program's exception, in a sentence
    notes: tuple[str, ...] = ()
    left_out: str | None = None  # why it was ended before it trained


class Extent(NamedTuple):
    """How much of a job is watched. By default, all of it."""

    steps: int | None = None  # only the first so many. With `looks_ahead`, unless it is a stage
    looks_ahead: bool = False  # for its worst step, within a bounded time
    skips: bool = True  # looking ahead may leave out work that shows nothing new
    in_detail: bool = True  # or else only the counters are read, which is several times quicker
    other_ranks: bool = True  # without `steps`, further ranks are played beside the watched one
    notes_loop: bool = False  # its lines and names, for the remedies that edit a script
    also_on: tuple[str, ...] = ()  # other emulated GPUs, for which this run is to answer too
    imbalance: float = DEFAULT_IMBALANCE  # the job's

    @property
    def is_whole(self) -> bool:
        return self.steps is None and not self.looks_ahead


class Following(NamedTuple):
    folder: str
    root: int
    extent: Extent
    is_trial: bool  # in a sandbox, where ranks are played
    rank: int | None
    ranks: int | None
    has_gpu_count: bool  # or else the command's own CUDA_VISIBLE_DEVICES gives it
    visible: str | None  # that variable, before the command

    @classmethod
    def inherited(cls) -> Following | None:
        return cls.decoded(text) if (text := os.environ.get(VARIABLE)) else None

    @classmethod
    def decoded(cls, text: str) -> Following:
        following = cls(*json.loads(text))
        return following._replace(extent=Extent(*following.extent))

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    def post(self, report: Report) -> None:
        path = Path(self.folder, f"{time.monotonic_ns():020}-{report.pid}.draft")
        with contextlib.suppress(FileNotFoundError):  # the root has gone
            path.write_text(json.dumps(report))
            path.rename(path.with_suffix(".final" if report.is_final else ".report"))

    def reports(self) -> list[Report]:
        """In the order in which the processes ended."""
        return [Report(*json.loads(path.read_bytes())) for path in self._posted()]

    def count_final_reports(self) -> int:
        return len(list(Path(self.folder).glob("*.final")))

    def has_trained(self) -> bool:
        """Whether a process has made steps, or has failed to."""
        return any(each.failure or (each.run and each.run["steps"]) for each in self.reports())

    def _posted(self) -> list[Path]:
        paths = Path(self.folder).glob("*")
        return sorted(path for path in paths if path.suffix in (".final", ".report"))

    def end_command(self) -> None:
        """Tell the root, and end all else below it, so that no shell goes on to its next line."""
        import psutil

        with contextlib.suppress(psutil.Error):
            own, root = psutil.Process(), psutil.Process(self.root)
            above, below = own.parents(), own.children(recursive=True)
            if root not in above and not os.path.isdir(self.folder):
                return  # its id may be another process's by now
            others = [each for each in root.children(recursive=True) if each not in (own, *below)]
            if NOTIFY:
                root.send_signal(NOTIFY)
            for each in others:  # parents come first
                with contextlib.suppress(psutil.Error):
                    each.kill() if each in above else each.terminate()

    def refuse(self, error: str) -> NoReturn:
        """End the whole command with an error, whatever its scripts would make of a status."""
        self.post(Report(os.getpid(), is_final=True, error=error))
        self.end_command()
        exit_unwatched(1)


def leave_unless_played(following: Following, rank: int) -> None:
    """Of ranks that a script has started itself, all but one end as they would meet."""
    if os.getpid() != following.root and rank != (played := following.rank or 0):
        why = f"a process was rank {rank}, and only rank {played} is played. Add --rank {rank}."
        following.post(Report(os.getpid(), left_out=why))
        exit_unwatched(0)


def is_in_shell(following: Following) -> bool:
    """Whether a shell of the command is waiting for this process, and may have more lines."""
    import psutil

    with contextlib.suppress(psutil.Error):
        above = itertools.takewhile(lambda p: p.pid != following.root, psutil.Process().parents())
        return any(Path(each.exe()).name in SHELLS for each in above)
    return False


def stop_following() -> None:
    """Leave this process's later children alone."""
    os.environ.pop(VARIABLE, None)


def playing_variables(placement: Placement) -> dict[str, str]:
    return {_PLAYED: json.dumps(placement)}


def inherited_placement() -> Placement | None:
    return placement_in(os.environ)


def placement_in(variables: Mapping[str, str]) -> Placement | None:
    text = variables.get(_PLAYED)
    return Placement(*json.loads(text)) if text else None

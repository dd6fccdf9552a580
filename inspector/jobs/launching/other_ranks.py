"""Starting the ranks that are played beside the watched one, where a launcher would start them.

They share its scratch layer, as a node's ranks share its files, and their output is hidden. Each
runs below a guard, which is this module as a program, and which ends it with the watched rank.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from inspector import emulation
from inspector.jobs.launching import meeting as meetings
from inspector.jobs.launching.following import Following
from inspector.jobs.launching.launch import Launch, torchrun_variables
from inspector.jobs.launching.meeting import Meeting, attend, current_meeting
from inspector.jobs.launching.rank_differences import differences_in, leading_imports
from inspector.jobs.placement import Placement
from inspector.jobs.process import exit_unwatched
from inspector.results.errors import InspectorError, describe
from inspector.results.sizes import format_size
from inspector.sandbox.host import free_host_bytes

FIRST_STEPS = 2  # the second has the optimizer's state, and DDP's final buckets
MAX_STAGES = 32
_MAX_OTHERS = 3
_POLL_SECONDS, _ARRIVAL_SECONDS = 0.05, 180
_NO_MEETING = {meetings.VARIABLE: ""}
# Files of a meeting: how to start a rank, why none can be, and that the script has started all.
_LAUNCH, _NO_LAUNCH, _PARKING = "launch", "no launch", "parking"

_without_launcher: list[tuple[Following, Placement]] = []


def _is_wanted(following: Following) -> bool:
    extent = following.extent
    return extent.steps is None and extent.other_ranks and emulation.emulated_gpu() is not None


def start(following: Following, placement: Placement, launch: Launch) -> dict[str, str]:
    """A launcher starts the others, and gets the variables by which its own rank meets them."""
    if (meeting := current_meeting()) and not meeting.is_first:
        return {}
    attend(meeting := _start(following, placement, lambda _: launch, launch.of(placement)[0]))
    return meeting.variables() if meeting else _NO_MEETING


def end() -> None:
    """A launcher's own rank has ended."""
    if (meeting := current_meeting()) and meeting.is_first:
        meeting.dismiss()


def start_beside(following: Following, placement: Placement | None, words: Sequence[str]) -> None:
    """With --ranks and no launcher, run this process's own `words` as the other ranks.

    They come late, because this script may turn out to start its ranks itself.
    """
    if not placement or not following.ranks or meetings.VARIABLE in os.environ:
        return
    listed = emulation.count_listed(os.environ)
    if not 0 < listed < placement.per_node:  # else a shell has chosen this rank's GPU
        _without_launcher[:] = [(following, placement)]
        launch = Launch.here(words, torchrun_variables(placement))
        attend(_start(following, placement, lambda _: launch, words, is_late=True))


def start_spawned(make_words: Callable[[Path], Sequence[str]]) -> None:
    """The script spawns its ranks, so the others run only its function, with `make_words`."""
    if _without_launcher and current_meeting():
        following, placement = _without_launcher.pop()

        def make_launch(folder: Path) -> Launch:
            return Launch.here(make_words(folder), torchrun_variables(placement))

        attend(_start(following, placement, make_launch, sys.argv))


def _start(
    following: Following,
    placement: Placement,
    make_launch: Callable[[Path], Launch],
    words: Sequence[str],
    is_late: bool = False,
) -> Meeting | None:
    end()
    if placement.ranks == 1 or os.name != "posix":
        return None
    extent, others = following.extent._replace(other_ranks=False), []
    following_of_stages = following._replace(extent=extent)
    if following.rank != 0 and _is_wanted(following):
        differences = differences_in(words, placement.ranks)
        # A rank that the user has chosen only needs rank 0, for its files and its broadcasts.
        others = [0] if placement.rank else [1, *sorted(differences.ranks)[1 - _MAX_OTHERS :]]
        if not (placement.rank or differences.may_come_late or extent.is_whole):
            extent = extent._replace(steps=FIRST_STEPS)
    folder = tempfile.mkdtemp(".ranks", dir=following.folder)  # only its owner can read it
    meeting = Meeting(folder, placement.rank, [placement.rank, *others])
    os.set_inheritable(meeting.hold_lock(), True)  # a launcher may become its rank
    try:
        launch = make_launch(meeting.folder)
    except Exception as error:  # the watched rank can do without
        meeting.write(meeting.folder / _NO_LAUNCH, describe(error).encode())
        for rank in others:
            _give_up(meeting, rank, error)
        return meeting
    plan = [json.dumps(following_of_stages), placement, launch]
    meeting.write(meeting.folder / _LAUNCH, json.dumps(plan).encode())
    for other in (placement._replace(rank=rank) for rank in others):
        _start_rank(meeting, following._replace(extent=extent), other, launch, is_late)
    return meeting


def summon(meeting: Meeting, ranks: Iterable[int], line: str) -> None:
    """Make these ranks stages, and start those that are not played yet. `line` needs them."""
    ranks, played = [meeting.rank, *ranks], meeting.ranks
    if new := [rank for rank in dict.fromkeys(ranks) if rank not in played]:
        _check_summons(meeting, new, line)
    for rank in ranks:
        is_new = meeting.add_stage(rank) and rank not in meeting.early_ranks
        if is_new and (plan := meeting.read(meeting.folder / _LAUNCH)):
            settings, (_, *sizes), launch = json.loads(plan)
            other = Placement(rank, *sizes)
            _start_rank(meeting, Following.decoded(settings), other, Launch(*launch), False)


def _check_summons(meeting: Meeting, ranks: Sequence[int], line: str) -> None:
    import psutil

    count, needs = len({*meeting.stages, meeting.rank, *ranks}), f"{line} needs rank {ranks[0]}"
    real = "Run the real ranks, with: torchrun --nproc-per-node N -m inspector watch SCRIPT.py"
    if count > MAX_STAGES:
        raise InspectorError(
            f"{needs}, so at least {count} ranks send to each other, and up to {MAX_STAGES} can "
            f"be played together. Try the job with fewer. {real}"
        )
    if (meeting.folder / _PARKING).exists():
        return
    if not (meeting.folder / _LAUNCH).exists():
        reason = meeting.read(meeting.folder / _NO_LAUNCH).decode()
        remedy = real if reason else "Give --ranks N, so that it is started when it is needed"
        raise InspectorError(
            f"{needs}, which cannot be started ({reason or 'it has ended'}). {remedy}."
        )
    memory = psutil.Process().memory_info()
    each, free = memory.rss - getattr(memory, "shared", 0), free_host_bytes()
    if len(ranks) * each > free:
        raise InspectorError(
            f"{needs}. Each stage is a process that takes about {format_size(each)} of RAM, "
            f"{len(ranks)} more are needed, and {format_size(free)} is free. Use a machine with "
            "more, or try the job with fewer stages."
        )


def _start_rank(
    meeting: Meeting, following: Following, other: Placement, launch: Launch, is_late: bool
) -> None:
    theirs = Meeting(str(meeting.folder), other.rank, meeting.early_ranks, is_late)
    own = following._replace(folder=str(theirs.path(other.rank, "reports")), rank=other.rank)
    try:
        _start_guard(theirs, own, Launch(*launch.of(other), launch.folder))
    except Exception as error:
        _give_up(meeting, other.rank, error)


def _give_up(meeting: Meeting, rank: int, error: Exception) -> None:
    meeting.write(meeting.path(rank, "output"), str(error).encode())
    meeting.leave(rank)


def _start_guard(meeting: Meeting, following: Following, launch: Launch) -> None:
    words, variables, folder = launch
    os.mkdir(following.folder)
    (settings,) = following.variables().values()
    unfollowed = {
        name: text for name, text in variables.items() if name not in following.variables()
    }
    lock = meeting.hold_lock()
    try:
        with meeting.path(meeting.rank, "output").open("ab") as output:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, settings, *words],
                cwd=folder,
                env=unfollowed | meeting.variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock],
                start_new_session=True,
                preexec_fn=_detach,
                check=False,
            )
    finally:
        os.close(lock)


def _detach() -> None:
    """Be no child of the script's, for which it might wait."""
    if os.fork():
        exit_unwatched(0)


def _guard(settings: str, *words: str) -> None:
    meeting = current_meeting()
    assert meeting
    following = Following.decoded(settings)._replace(root=os.getpid())
    signal.signal(signal.SIGTERM, lambda *_: os.killpg(0, signal.SIGKILL))
    try:
        child = subprocess.Popen(words, env=os.environ | following.variables())
        while child.poll() is None and not (meeting.is_dismissed or meeting.has_left(meeting.rank)):
            time.sleep(_POLL_SECONDS)
    except OSError as error:
        print(f"Cannot run {words[0]}: {error.strerror}.", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)  # the session that `_start_guard` has made, and only that


def wait_if_late() -> None:
    """Before a late rank's script. Its libraries are imported while the first rank starts up."""
    if not ((meeting := current_meeting()) and meeting.is_late):
        return
    script = Path(sys.argv[0]).resolve()
    sys.path.insert(0, str(script.parent))
    try:
        for name in leading_imports(script):
            module, _, attribute = name.rpartition(".")
            with contextlib.suppress(Exception):  # the script will meet it again
                if not (module and hasattr(importlib.import_module(module), attribute)):
                    importlib.import_module(name)
    finally:
        sys.path.remove(str(script.parent))
    # Its guard ends it if the first never joins.
    meeting.wait(lambda: meeting.barriers_of(meeting.ranks[0]) > 0, math.inf)


def stays_on_joining(following: Following, rank: int) -> bool:
    """Of the ranks that a script has started itself, is this one played beside rank 0?

    Rank 1 normally is. The others wait here until it is clear whether they are stages.
    """
    if following.rank or (rank and os.getpid() == following.root):
        return False
    early = [0, 1] if _is_wanted(following) and following.rank is None else [0]
    meeting = Meeting(os.path.join(following.folder, "joined.ranks"), rank, early)
    meeting.folder.mkdir(exist_ok=True)
    if meeting.path(rank, "lock").exists() or meeting.has_left(rank):  # it comes too late
        return False
    meeting.hold_lock()
    attend(meeting)
    if not rank:
        meeting.write(meeting.folder / _PARKING)
        meeting.write(meeting.path(0, "arrived"))
        if meeting.others:
            _wait_for_rank_1(meeting, following)
        return False
    if rank not in early and not _is_summoned(meeting):
        return False
    with meeting.path(rank, "output").open("ab") as output:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
                os.dup2(output.fileno(), stream.fileno())
    threading.Thread(target=_exit_when_dismissed, args=[meeting], daemon=True).start()
    return True


def _wait_for_rank_1(meeting: Meeting, following: Following) -> None:
    lock = meeting.path(1, "lock")
    for _ in range(_ARRIVAL_SECONDS):
        if meeting.wait(lock.exists, 1) or not _may_come(following):
            break
    if not lock.exists():
        meeting.leave(1)


def _is_summoned(meeting: Meeting) -> bool:
    def is_settled() -> bool:
        is_over = meeting.is_dismissed or not (meeting.folder / _PARKING).exists()
        return is_over or meeting.rank in meeting.stages

    if meeting.wait(meeting.path(0, "arrived").exists, _ARRIVAL_SECONDS):
        meeting.wait(is_settled, math.inf)
    return meeting.rank in meeting.stages


def release_parked() -> None:
    """Rank 0 has made a step, so the script's own ranks that it has not needed may end."""
    if (meeting := current_meeting()) and meeting.is_first:
        (meeting.folder / _PARKING).unlink(missing_ok=True)


def _may_come(following: Following) -> bool:
    """Whether the command has a process that could be another rank: the script, started anew."""
    import psutil

    own, script = psutil.Process(), os.path.basename(sys.argv[0]).removesuffix(".py")
    for each in {*psutil.Process(following.root).children(recursive=True)} - {own, *own.parents()}:
        with contextlib.suppress(psutil.Error):
            words = each.cmdline()
            is_fork = words == own.cmdline() and each.environ() == own.environ()
            is_spawned = "--multiprocessing-fork" in words
            if is_spawned or (not is_fork and any(script in word for word in words)):
                return True
    return False


def _exit_when_dismissed(meeting: Meeting) -> None:
    while not meeting.is_dismissed:
        time.sleep(_POLL_SECONDS)
    exit_unwatched(0)  # any other status would make the script end its other ranks


if __name__ == "__main__":
    _guard(*sys.argv[1:])

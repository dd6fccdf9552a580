"""The end of a rank's process, if its job has others: their results go to the watched rank."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from inspector.engines.observe import failures, stages
from inspector.engines.observe.document import ending_of
from inspector.engines.observe.stages import RankResult
from inspector.engines.observe.watching import WatchOutcome
from inspector.jobs.launching.following import Extent
from inspector.jobs.launching.meeting import PATIENCE_SECONDS, Meeting, current_meeting
from inspector.jobs.process import Signalled, exit_unwatched
from inspector.loading import run_from
from inspector.results import schema
from inspector.results.errors import describe
from inspector.results.notices import add_notices, notice
from inspector.results.other_ranks import PlayedRank, combined
from inspector.results.result import document_of
from inspector.results.run import Run
from inspector.runtime.ranks.peers import CUT
from inspector.runtime.ranks.playing import SimulatedRank
from inspector.runtime.source_text import texts_at

if TYPE_CHECKING:
    from inspector.engines.observe.session import Session

_LAST_LINE_BYTES = 300
_SAME_PACE = 1.05  # ranks with other batches differ by this much


def is_beside_another() -> bool:
    """Whether this process is a rank that is played beside the watched one."""
    return bool((meeting := current_meeting()) and meeting.has_joined and not meeting.is_first)


def hand_over(
    run: Run | None, error: BaseException | None, session: Session, extent: Extent
) -> NoReturn:
    if meeting := current_meeting():
        result = _result_of(run, session)
        if not session.has_stopped_script:
            result = _with_error(result, error)
        elif extent.steps and extent.looks_ahead and not result.is_stage:
            result = result._replace(ending=CUT)
        meeting.deliver(result, result.ending)
    exit_unwatched(0)  # any other status could make a script end its other ranks


def _result_of(run: Run | None, session: Session) -> RankResult:
    played = _played(document_of(run), session.played) if run and session.played else None
    peers = session.peers
    return RankResult(
        played,
        played.document["script"]["ending"] if played else "stopped",
        is_stage=bool(peers and peers.is_stage),
        is_bystander=bool(peers and peers.is_aside),
        has_unplayed_peers=bool(peers and peers.has_unplayed_peers and not peers.is_aside),
        steps=session.stage_steps,
        collectives=session.played.collectives.among(_stages()) if session.played else {},
    )


def _stages() -> list[int]:
    return meeting.stages if (meeting := current_meeting()) else []


def _with_error(result: RankResult, error: BaseException | None) -> RankResult:
    if error is None or (ending := ending_of(error)) == "finished":
        return result._replace(ending="finished")
    ours = failures.own_error(error)
    return result._replace(
        ending=ending,
        error=str(ours) if ours else describe(error),
        traceback=None if ours else "".join(traceback.format_exception(error)),
        notes=failures.notes_on(error),
    )


def with_other_ranks(
    run: Run | None, session: Session, chosen: int | None
) -> tuple[Run | None, WatchOutcome | None]:
    """The job's run: with the ranks that were played beside this one, or else saying so.

    If another stage has failed, there is also its outcome, which is the job's.
    """
    meeting, document = current_meeting(), run and document_of(run)
    if meeting and not (meeting.has_joined and meeting.is_first):
        meeting = None
    try:
        if not document or int(document["environment"].get("ranks") or 1) == 1:
            return run, None
        own = _result_of(run, session)
        is_joined = meeting and (meeting.stages or (meeting.rank == 0 and meeting.others))
        if not (meeting and is_joined and session.played and own.ending in stages.ENDED_WELL):
            _doubt_ring(document, session, [int(document["environment"].get("rank") or 0)])
            return Run(_not_reached(document)), None
        results, per_node = _gathered(meeting, own), session.played.placement.per_node
        if meeting.stages:
            whole, failure = stages.pipeline_run(results, meeting, per_node, chosen)
        else:
            whole, failure = _alike_run(results, per_node), None
        timed = [] if meeting.stages else _take_slowest(whole, results)
        _doubt_ring(whole, session, timed)
        whole["lines"] |= texts_at(each["source"] for each in whole["script"].get("moments", ()))
        return Run(whole), failure
    finally:
        if meeting:
            meeting.leave()
            meeting.dismiss()


def _gathered(meeting: Meeting, own: RankResult) -> dict[int, RankResult]:
    """By rank, with this one first."""
    meeting.leave(ending=own.ending)

    def is_over() -> bool:
        has_failed = any(meeting.ending_of(rank) == "raised" for rank in meeting.stages)
        return has_failed or all(map(meeting.has_left, meeting.others))

    with contextlib.suppress(KeyboardInterrupt, Signalled):
        so_far = time.time() - meeting.path(meeting.rank, "lock").stat().st_mtime
        meeting.wait(is_over, so_far + PATIENCE_SECONDS)
    return {meeting.rank: own} | {rank: _read(meeting, rank) for rank in meeting.others}


def _read(meeting: Meeting, rank: int) -> RankResult:
    if not (fields := meeting.result_of(rank)):
        if not meeting.has_left(rank):
            return RankResult(None, "interrupted", "it was still running")
        output = meeting.read(meeting.path(rank, "output")).decode(errors="replace").strip()
        reason = output.rpartition("\n")[2][-_LAST_LINE_BYTES:]
        return RankResult(None, "raised", reason, output)
    result = RankResult(*fields)
    steps = {int(step): each for step, each in result.steps.items()}
    played = fields[0] and PlayedRank(document_of(run_from(fields[0][0])), *fields[0][1:])
    return result._replace(played=played, steps=steps)


def _alike_run(results: Mapping[int, RankResult], per_node: int) -> schema.RunDocument:
    """Of ranks that send each other no messages."""
    played = [each.played for each in results.values() if each.played]
    bystanders = {rank for rank, each in results.items() if each.is_bystander}
    document = combined(played, per_node, bystanders) if len(played) > 1 else played[0].document
    failed = [
        notice("other_rank_failed", rank=rank, reason=(each.error or "no result").rstrip("."))
        for rank, each in results.items()
        if not each.played or each.ending not in (*stages.ENDED_WELL, CUT)
    ]
    add_notices(document, failed)
    cut_short = {rank for rank, each in results.items() if each.ending == CUT} - bystanders
    shown = document["environment"].get("rank")
    is_clean = shown == 0 and "other_ranks_bytes" not in document["environment"]
    document["script"]["ranks_are_alike"] = is_clean and cut_short == {*results} - {0}
    unseen = [
        *played[0].document["not_reached"],
        *([] if shown in cut_short else document["not_reached"]),
    ]
    document["not_reached"] = list(dict.fromkeys(unseen))
    # A rank that needs more in its first steps may also do so later.
    is_open = failed or bystanders or shown in cut_short or results[0].has_unplayed_peers
    return _not_reached(document) if is_open else document


def _take_slowest(document: schema.RunDocument, results: Mapping[int, RankResult]) -> list[int]:
    """Ranks wait for each other in every step. It returns those whose times were compared."""
    times = {
        rank: each.played.document["step_time"]
        for rank, each in results.items()
        if each.played and each.ending in stages.ENDED_WELL and not each.is_bystander
        if "step_time" in each.played.document
    }
    if times and "step_time" in document:
        slowest = max(times.values(), key=lambda each: each["seconds"])
        if slowest["seconds"] > _SAME_PACE * document["step_time"]["seconds"]:
            document["step_time"] = slowest
    return list(times)


def _doubt_ring(document: schema.RunDocument, session: Session, timed: list[int]) -> None:
    """The world's last rank is also the last of its ring."""
    last = int(document["environment"].get("ranks") or 1) - 1
    is_in_ring = session.peers and session.peers.is_in_ring
    if is_in_ring and "step_time" in document and last not in timed:
        add_notices(document, [notice("uneven_ring", rank=last)])


def _played(document: schema.RunDocument, played: SimulatedRank) -> PlayedRank:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return PlayedRank(
        document,
        [entry.strip() for entry in visible.split(",") if visible],
        played.nccl_bytes_by_device(),
        _by_device(played.visits.context_lines),
        _by_device(played.visits.at_first_step),
    )


def _by_device(by_index: Mapping[int, Any]) -> dict[str, Any]:
    return {f"cuda:{index}": value for index, value in by_index.items()}


def _not_reached(document: schema.RunDocument) -> schema.RunDocument:
    document["not_reached"] = list(dict.fromkeys([*document["not_reached"], "other_ranks"]))
    return document

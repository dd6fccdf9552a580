"""One run from those of a pipeline's played stages: the worst one's, with a row for each."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import torch

from inspector.emulation.timing.stopwatch import weighted_mean
from inspector.engines.observe.gap import gap_between, read_system
from inspector.engines.observe.watching import WatchOutcome
from inspector.jobs.launching.meeting import Meeting
from inspector.jobs.launching.other_ranks import FIRST_STEPS
from inspector.results import schema
from inspector.results.errors import InspectorError
from inspector.results.notices import add_notices, notice
from inspector.results.other_ranks import PlayedRank, combined_stages
from inspector.results.provenance import is_emulated
from inspector.results.rank_tables import has_stages, runs_of
from inspector.results.verdict import lacked_host_memory, verdict_of
from inspector.runtime.ranks.matching import GroupCalls, unmatched_collective
from inspector.runtime.ranks.peers import CUT
from inspector.simulation.pipeline import OWN_GPU, StageSteps, with_bubbles

ENDED_WELL = ("finished", "stopped", "out_of_memory")
_EXIT_SECONDS = 2
_MAX_TRACEBACK = 20_000  # characters


class RankResult(NamedTuple):
    """What a played rank hands over as it ends."""

    played: PlayedRank | None
    ending: str
    error: str | None = None
    traceback: str | None = None  # unless the error is Inspector's own
    notes: Sequence[str] = ()
    is_stage: bool = False  # it has exchanged messages
    is_bystander: bool = False  # it was waiting for a rank that is not played
    has_unplayed_peers: bool = False
    steps: Mapping[int, StageSteps] = {}
    collectives: Mapping[str, GroupCalls] = {}  # by the group's name


def pipeline_run(
    results: Mapping[int, RankResult], meeting: Meeting, per_node: int, chosen: int | None
) -> tuple[schema.RunDocument, WatchOutcome | None]:
    """The job's run, and its outcome if a stage has failed. The watched rank comes first."""
    _leave_out_each_others_memory(results, meeting)
    stages, has_rank_1 = meeting.stages, meeting.early_ranks[:2] == [0, 1]
    failed = next((rank for rank in stages if results[rank].ending == "raised"), None)
    played = [each.played for each in results.values() if each.played]
    unfinished = {
        rank
        for rank, each in results.items()
        if each.is_bystander or (rank not in stages and each.ending not in (*ENDED_WELL, CUT))
    }
    document = combined_stages(played, per_node, unfinished, failed if chosen is None else chosen)
    if not has_stages(document):  # they only swap tensors, as experts do
        document["environment"].pop("stage", None)
        for row in document["ranks"]:
            row["stage"] = None
    rows = [each.document for each in played if each.rank in stages]
    _add_bubbles(document, [each for each in results.values() if each.is_stage])
    if has_stages(document) and document["reserved_bytes"] is not None:
        listed = (
            _row(results[row["rank"]]) for row in document["ranks"] if row["stage"] is not None
        )
        document["script"]["stages"] = sorted(listed, key=lambda row: (row["stage"], row["rank"]))
    unseen = {kind for each in rows for kind in each["not_reached"]}
    ranks = int(document["environment"]["ranks"] or 0)
    if not _has_seen_all_ranks(results, stages, ranks, has_rank_1):
        unseen.add("other_ranks")
    document["not_reached"] = [each for each in get_args(schema.Unreached) if each in unseen]
    rank = document["environment"]["rank"]
    if leaking := [e.rank for e in played if e.document["leaks"] and e.rank != rank]:
        add_notices(document, [notice("leaking_stages", ranks=runs_of(leaking), rank=leaking[0])])
    for rank, each in results.items():
        if rank not in stages and each.ending == "raised":
            reason = (each.error or "").rstrip(".")
            add_notices(document, [notice("other_rank_failed", rank=rank, reason=reason)])
    if failed is not None:
        return document, _failure(failed, results[failed])
    calls = {r: results[r].collectives for r in stages if results[r].ending in ENDED_WELL}
    steps = {each.rank: len(each.document["steps"]) for each in played}
    error = _why_incomplete(results, stages, chosen) or unmatched_collective(calls, steps)
    return document, WatchOutcome(None, InspectorError(error)) if error else None


def _leave_out_each_others_memory(results: Mapping[int, RankResult], meeting: Meeting) -> None:
    """On a real GPU a stage has counted the others as other programs, so read it again alone."""
    documents = [each.played.document for each in results.values() if each.played]
    device = torch.device(str(documents[0]["environment"]["device"]))
    if device.type != "cuda" or is_emulated(documents[0]["environment"]):
        return
    meeting.wait(lambda: not any(map(meeting.lives, meeting.others)), _EXIT_SECONDS)
    meeting.wait(bool, _EXIT_SECONDS)  # the driver takes a moment to free a process's memory
    alone = gap_between(0, read_system(device))
    for gap in (each["gap"] for each in documents):
        if gap["system_bytes"] and gap["rest_bytes"] and (rest := alone["rest_bytes"]):
            gap["system_bytes"] += rest - gap["rest_bytes"]
            gap["rest_bytes"], gap["other_process_bytes"] = rest, alone["other_process_bytes"]


def _row(result: RankResult) -> schema.PipelineRow:
    assert result.played
    document = result.played.document
    verdict, time = verdict_of(document), document.get("step_time")
    # A stage that was stopped in its first steps, as another ran out of memory, may need more.
    is_known = verdict and verdict.is_complete and len(document["steps"]) >= FIRST_STEPS
    return schema.PipelineRow(
        stage=int(document["environment"]["stage"] or 0),
        rank=result.played.rank,
        blocks=None,
        needed_bytes=verdict.needed_bytes if verdict and is_known else None,
        allocated_bytes=document["allocated_bytes"] if is_known else None,
        reserved_bytes=document["reserved_bytes"] if is_known else None,
        work_seconds=time["seconds"] if time else None,
    )


def _has_seen_all_ranks(
    results: Mapping[int, RankResult], stages: Sequence[int], ranks: int, has_rank_1: bool
) -> bool:
    """Beside rank 0's pipeline, rank 1 stands for the ranks of the others, if it was played."""
    if any(each.has_unplayed_peers or not each.played for each in results.values()):
        return False
    if len(stages) == ranks:
        return True
    others = [each for rank, each in results.items() if rank not in stages]
    # A rank is cut short only if the script's text gives no reason why it should differ later.
    return has_rank_1 and all(
        each.ending == CUT or (each.ending in ENDED_WELL and not each.is_bystander)
        for each in others
    )


def _add_bubbles(document: schema.RunDocument, stages: Sequence[RankResult]) -> None:
    """One stage's time says nothing without the others', so it is then left out."""
    if not (own := document.pop("step_time", None)):
        return
    timed = [{n for n, step in each.steps.items() if OWN_GPU in step} for each in stages]
    # A stage without an optimizer has no steps of its own, and cannot be timed.
    if numbers := sorted(set.intersection(*timed)):
        times = [with_bubbles(own, [each.steps[number] for each in stages]) for number in numbers]
        document["step_time"] = weighted_mean(times, [1] * len(times))


def _failure(rank: int, result: RankResult) -> WatchOutcome:
    if result.traceback is None:
        return WatchOutcome(None, InspectorError(result.error or ""))
    if output := result.traceback.rstrip()[-_MAX_TRACEBACK:]:
        print(f"Rank {rank}: {output}", file=sys.stderr)
    if result.played:
        text = f"Rank {rank} has failed with {(result.error or '').rstrip('.')}."
    else:
        text = (
            f"Rank {rank} has ended without a result. If its output shows no error, it may have "
            f"been killed for lack of RAM. Watch it with --rank {rank}."
        )
    return WatchOutcome(None, InspectorError(text), notes=tuple(result.notes))


def _why_incomplete(
    results: Mapping[int, RankResult], stages: Sequence[int], chosen: int | None
) -> str | None:
    """Why the figures must not be taken for the job's, although no stage has raised an error."""
    for rank in stages:
        result = results[rank]
        if result.ending == "interrupted":
            return f"Rank {rank} did not get to its end: {result.error}. See it with --rank {rank}."
        if result.ending != "out_of_memory" or not result.played:
            continue
        document = result.played.document
        environment, failure = document["environment"], document["out_of_memory"]
        if not (is_emulated(environment) or lacked_host_memory(document)) and failure:
            needed = (document["reserved_bytes"] or 0) + (failure["requested_bytes"] or 0)
            if needed < int(environment.get("gpu_total_bytes") or 0):
                return (
                    f"The {len(stages)} played stages share this machine's GPU, and together they "
                    "have filled it. Give each an emulated one, with --gpu NAME."
                )
        if chosen not in (None, rank) and results[next(iter(results))].ending == "stopped":
            return (
                f"Rank {rank} has run out of memory, so rank {chosen} could not go on, and may "
                f"need more than it shows. Leave out --rank to see rank {rank}."
            )
    return None

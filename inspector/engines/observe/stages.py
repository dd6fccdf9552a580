"""One run from those of a pipeline's played stages: the worst one's, with a row for each."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from inspector.emulation.timing.stopwatch import weighted_mean
from inspector.engines.observe.watching import WatchOutcome
from inspector.jobs.launching.meeting import Meeting
from inspector.results import schema
from inspector.results.errors import InspectorError
from inspector.results.notices import add_notices, notice
from inspector.results.other_ranks import PlayedRank, combined_stages
from inspector.results.provenance import is_emulated
from inspector.results.rank_tables import has_stages, runs_of
from inspector.results.verdict import lacked_host_memory
from inspector.simulation.pipeline import OWN_GPU, StageSteps, with_bubbles

ENDED_WELL = ("finished", "stopped", "out_of_memory")
_MAX_TRACEBACK = 20_000  # characters


class RankResult(NamedTuple):
    """What a played rank hands over as it ends."""

    played: PlayedRank | None
    ending: str
    error: str | None = None
    traceback: str | None = None  # unless the error is Inspector's own
    notes: Sequence[str] = ()
    is_bystander: bool = False  # it was waiting for a rank that is not played
    has_unplayed_peers: bool = False
    steps: Mapping[int, StageSteps] = {}


def pipeline_run(
    results: Mapping[int, RankResult], meeting: Meeting, per_node: int, chosen: int | None
) -> tuple[schema.RunDocument, WatchOutcome | None]:
    """The job's run, and its outcome if a stage has failed. The watched rank comes first."""
    stages, has_rank_1 = meeting.stages, meeting.early_ranks[:2] == [0, 1]
    failed = next((rank for rank in stages if results[rank].ending == "raised"), None)
    played = [each.played for each in results.values() if each.played]
    unfinished = {r for r, e in results.items() if r not in stages and e.ending not in ENDED_WELL}
    unfinished |= {rank for rank, each in results.items() if each.is_bystander}
    document = combined_stages(played, per_node, unfinished, failed if chosen is None else chosen)
    if not has_stages(document):  # they only swap tensors, as experts do
        document["environment"].pop("stage", None)
        for row in document["ranks"]:
            row["stage"] = None
    rows = [each.document for each in played if each.rank not in unfinished]
    _add_bubbles(document, [results[rank] for rank in stages])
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
    error = _why_incomplete(results, stages, chosen)
    return document, WatchOutcome(None, InspectorError(error)) if error else None


def _has_seen_all_ranks(
    results: Mapping[int, RankResult], stages: Sequence[int], ranks: int, has_rank_1: bool
) -> bool:
    """Beside rank 0's pipeline, rank 1 stands for the ranks of the others, if it was played."""
    if any(each.has_unplayed_peers or not each.played for each in results.values()):
        return False
    if len(stages) == ranks:
        return True
    others = {rank: each for rank, each in results.items() if rank not in stages}
    # The script's text has singled out any but rank 1.
    if any(e.ending not in ENDED_WELL or (e.is_bystander and r != 1) for r, e in others.items()):
        return False
    return has_rank_1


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
    print(f"Rank {rank}: {result.traceback.rstrip()[-_MAX_TRACEBACK:]}", file=sys.stderr)
    error = InspectorError(f"Rank {rank} has failed with {(result.error or '').rstrip('.')}.")
    return WatchOutcome(None, error, notes=tuple(result.notes))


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

"""One outcome for a command, from those of all its processes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from inspector.engines.observe import journal
from inspector.engines.observe.watching import WatchOutcome
from inspector.jobs.launching.following import Following
from inspector.results.errors import InspectorError

if TYPE_CHECKING:
    from inspector.results.schema import RunDocument

_IMPORTS_BYTES = 2**20  # libraries make a few small tensors as they are imported


def outcome_of_command(own: WatchOutcome, following: Following) -> WatchOutcome:
    """The outcome of the process that trained. `own` is the root's, and has the exit status."""
    from inspector.results.result import document_of

    reports, killed = following.reports(), journal.left_behind(following.folder)
    owns = [document_of(own.run)] if own.run else []
    others = [each.run for each in reports if each.run]
    others += [killed[pid] for pid in killed.keys() - {each.pid for each in reports}]
    if own.was_stopped or not (reports or others):
        return own._replace(run=None) if own.error and owns and _is_idle(owns[0]) else own
    final = next((each for each in reports if each.is_final), None)
    ours = next((InspectorError(each.error) for each in reports if each.error), None)
    # On a tie the first to end is taken. A launcher only repeats its failure.
    working = [each for each in [*others, *owns] if not _is_idle(each)]
    chosen = max(working, key=_rank, default=None)
    notes = [*own.notes, *(note for each in reports for note in each.notes)]
    failures = [f"{each.failure}." for each in reports if each.failure]
    if chosen is None or chosen["script"]["ending"] == "finished":
        notes += failures[:1]
    if chosen is None:
        notes += [each.left_out for each in reports if each.left_out][:1]
    run = own.run if chosen and owns and chosen is owns[0] else chosen and _run(chosen, working)
    error = ours or (None if final else own.error)
    if chosen and chosen["script"]["ending"] in ("raised", "interrupted"):
        error = error or SystemExit(1)  # a pipe or a later line has hidden it
    elif not (chosen and (chosen.get("steps") or chosen["out_of_memory"])) and failures:
        error, run = error or SystemExit(1), None  # what has run was only the preparation
    return WatchOutcome(run or None, error, final is not None, tuple(dict.fromkeys(notes)))


def _is_idle(document: RunDocument) -> bool:
    """Whether a process has done no more than import libraries, as a launcher does."""
    if document.get("steps") or document["out_of_memory"]:
        return False
    # A span's first fields are its kind and its name.
    phases = {span[1] for span in document["trace"]["spans"] if span[0] == "phase"}
    is_small = document["peak_bytes"] + document["resident_bytes"] < _IMPORTS_BYTES
    return (
        is_small and document["environment"]["device"] == "cpu" and phases <= {"setup", "unknown"}
    )


def _rank(document: RunDocument) -> tuple[Any, ...]:
    has_steps, is_on_gpu = bool(document.get("steps")), document["environment"]["device"] != "cpu"
    has_failed = document["script"]["ending"] != "finished"
    size = document["peak_bytes"] if has_steps or not has_failed else 0
    return bool(document["out_of_memory"]), has_steps, is_on_gpu, has_failed and not has_steps, size


def _run(document: RunDocument, documents: list[RunDocument]) -> Any:
    """With a row for each rank, if real ones have run."""
    from inspector.loading import run_from
    from inspector.results.rank_tables import rank_row

    if document["environment"].get("played") is not False:
        return run_from(document)
    real = [each for each in [*documents, document] if each["environment"].get("played") is False]
    return run_from(document, list({row["rank"]: row for row in map(rank_row, real)}.values()))

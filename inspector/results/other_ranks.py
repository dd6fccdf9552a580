"""One run from those of several played ranks, with what the others keep on the shown rank's GPU.

A rank that was not played is taken to do what rank 1 does, on its own GPU and on the others'.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from inspector.results import schema
from inspector.results.notices import add_notices, notice
from inspector.results.provenance import is_emulated
from inspector.results.rank_tables import rank_row, total_bytes
from inspector.results.trace import Trace
from inspector.results.verdict import caught_failure_step, verdict_of

LOAD = "torch.load"  # the op of the tensors that it makes
_NOISE = 0.01  # another rank is shown only if it needs more by this share


class PlayedRank(NamedTuple):
    """A rank's run, and what its process has noted. A key is a device, such as "cuda:0"."""

    document: schema.RunDocument
    visible: Sequence[str] = ()  # its CUDA_VISIBLE_DEVICES, which says which GPU a device is
    nccl_bytes: Mapping[str, int] = {}
    context_lines: Mapping[str, str] = {}
    at_first_step: Mapping[str, Sequence[int]] = {}  # the most that was reserved, and what still is

    @property
    def rank(self) -> int:
        return int(self.document["environment"].get("rank") or 0)

    @property
    def main_gpu(self) -> str:
        return self.gpu_of(str(self.document["environment"]["device"]))

    def gpu_of(self, device: str) -> str:
        index = device.removeprefix("cuda:")
        is_listed = index.isdecimal() and int(index) < len(self.visible)
        return self.visible[int(index)] if is_listed else index


class _Use(NamedTuple):
    """What one rank takes of one GPU, with its context."""

    peak_bytes: int
    kept_bytes: int  # while the job trains: less, if a cache was emptied before that
    source: str | None = None
    is_load: bool = False


class _Crowd(NamedTuple):
    """A rank on a GPU, and what the others have there, each with how many ranks it stands for."""

    host: PlayedRank
    gpu: str
    guests: list[tuple[int, _Use]]

    @property
    def foreign_bytes(self) -> int:
        kept = sum(count * use.kept_bytes for count, use in self.guests)
        peak = sum(count * use.peak_bytes for count, use in self.guests)
        if peak == kept:
            return kept
        document = self.host.document
        return max(kept, peak - (total_bytes(document) - _setup_bytes(document)))

    @property
    def size(self) -> tuple[bool, int]:
        document = self.host.document
        return bool(document["out_of_memory"]), total_bytes(document) + self.foreign_bytes

    @property
    def need(self) -> tuple[int, bool, int]:
        """Orders a pipeline's stages, whose caches and NCCL's buffers differ too."""
        document = self.host.document
        has_run_out, has_caught = bool(document["out_of_memory"]), caught_failure_step(document)
        if not (verdict := verdict_of(document)):
            return 2 * has_run_out, False, self.size[1]
        lacks_room = {False: 2, None: 1, True: 0}[verdict.fits] + has_run_out
        return lacks_room, has_caught is not None, verdict.seen_bytes + self.foreign_bytes


def combined(
    played: Sequence[PlayedRank], per_node: int, unfinished: Collection[int] = ()
) -> schema.RunDocument:
    """The run of the rank whose GPU needs the most. Rank 0 comes first, and then rank 1.

    The `unfinished` ranks count only for what they have left on the others' GPUs.
    """
    first, *crowds = (e for e in _crowds(played, per_node) if e.host.rank not in unfinished)
    has_run_out, nbytes = first.size
    worst = max(crowds, key=lambda crowd: crowd.size, default=first)
    if worst.size <= (has_run_out, nbytes * (1 + _NOISE)):
        worst = first
    document = _document_of(worst, played, unfinished)
    if worst.host is not first.host:
        _show_in_place(document, first.host.document)
    if worst.guests:
        _add_guests(document, worst)
    return document


def combined_stages(
    played: Sequence[PlayedRank], per_node: int, unfinished: Collection[int], shown: int | None
) -> schema.RunDocument:
    """As `combined`, for ranks that are meant to differ. The rank `shown` need not be the worst."""
    # Stages on a real GPU share it only because they are played.
    if played[0].rank == 0 and is_emulated(played[0].document["environment"]):
        crowds = _crowds(played, per_node)
    else:
        crowds = [_Crowd(each, each.main_gpu, []) for each in played]
    crowds = [each for each in crowds if each.host.rank not in unfinished]
    worst = max(crowds, key=lambda crowd: (crowd.host.rank == shown, crowd.need))
    document = _document_of(worst, played, unfinished)
    if worst.guests:
        _add_guests(document, worst)
    return document


def _document_of(
    crowd: _Crowd, played: Sequence[PlayedRank], unfinished: Collection[int]
) -> schema.RunDocument:
    """With what only the first rank's run says about the job."""
    document, first = crowd.host.document.copy(), played[0].document["script"]
    rows = (rank_row(each.document) for each in played if each.rank not in unfinished)
    document["ranks"] = sorted(rows, key=lambda row: row["rank"])
    document["lines"] = {k: v for each in played for k, v in each.document["lines"].items()}
    document["environment"] = document["environment"].copy()
    document["script"] = script = document["script"].copy()
    script["name"] = first["name"]
    if "batches" in first:
        script.setdefault("batches", first["batches"])
    return document


def _crowds(played: Sequence[PlayedRank], per_node: int) -> list[_Crowd]:
    uses = {each.rank: _uses(each) for each in played}
    first, second = played[0], next((each for each in played if each.rank == 1), None)
    on_node = [each for each in played if each.rank < per_node]
    unplayed = per_node - len(on_node) if second else 0

    def of_unplayed(gpu: str) -> _Use | None:
        """A GPU that only one of the two uses may be that rank's own second one."""
        if not (second and gpu in uses[0] and gpu in uses[1]):
            return None
        if gpu != second.main_gpu or gpu == first.main_gpu:
            return uses[1][gpu]
        sources = {span.source for span in second.document["trace"]["spans"]}
        return uses[0][gpu] if uses[0][gpu].source in sources else None

    def crowd(host: PlayedRank, gpu: str, is_for_unplayed: bool = False) -> _Crowd:
        others = [e for e in on_node if host.rank < per_node and (e is not host or is_for_unplayed)]
        guests = [(1, uses[each.rank][gpu]) for each in others if gpu in uses[each.rank]]
        count = unplayed - is_for_unplayed if host.rank < per_node else 0
        if count > 0 and (use := of_unplayed(gpu)):
            guests.append((count, use))
        return _Crowd(host, gpu, guests)

    crowds = [crowd(each, each.main_gpu) for each in played]
    homes = [first.gpu_of(f"cuda:{rank}") for rank in range(per_node)]
    if second and [first.main_gpu, second.main_gpu] == homes[:2]:
        theirs = {*homes} - {each.main_gpu for each in on_node}
        crowds += [crowd(second, gpu, True) for gpu in sorted(theirs & uses[0].keys())]
    return crowds


def _uses(played: PlayedRank) -> dict[str, _Use]:
    """By GPU."""
    document = played.document
    context = int(document["environment"].get("gpu_context_bytes") or 0)
    uses = {name: _Use(context, context, line) for name, line in played.context_lines.items()}
    main: Any = {**document, "device": document["environment"]["device"]}
    for figures in (main, *document["other_devices"]):
        if (device := figures["device"]) != "cpu":
            peak = figures["reserved_bytes"] or total_bytes(figures)
            earlier_peak, kept = played.at_first_step.get(device, (0, 0))
            kept = kept if earlier_peak >= peak else peak
            outside = context + played.nccl_bytes.get(device, 0)
            op, source = _largest_maker(Trace(figures["trace"]))
            source = source or played.context_lines.get(device)
            uses[device] = _Use(peak + outside, kept + outside, source, op == LOAD)
    return {played.gpu_of(device): use for device, use in uses.items()}


def _largest_maker(trace: Trace) -> tuple[str | None, str | None]:
    """The op and line that have put the most there. A step only adds to what was set up."""
    sizes: dict[bool, collections.Counter[Any]] = collections.defaultdict(collections.Counter)
    for number, storage in enumerate(trace.storages):
        is_at_peak = trace.allocated_at[number] <= trace.peak < trace.freed_at[number]
        if is_at_peak and storage["call"] is not None:
            row = trace.span_rows[storage["call"]]
            if row["op"] == LOAD and not sizes:
                return LOAD, row["source"]  # what came later may only be a copy of it
            if row["source"]:
                sizes[row["phase"] == "setup"][row["op"], row["source"]] += storage["bytes"]
    makers = sizes[True] or sizes[False]
    return makers.most_common(1)[0][0] if makers else (None, None)


def _setup_bytes(document: schema.RunDocument) -> int:
    trace = Trace(document["trace"])
    levels = zip(trace.total.tolist(), trace.event_rows, strict=True)
    return max((nbytes for nbytes, row in levels if row["phase"] == "setup"), default=0)


def _show_in_place(document: schema.RunDocument, first: schema.RunDocument) -> None:
    """Say that another rank's run is shown, and why."""
    script, rank = document["script"], int(document["environment"].get("rank") or 0)
    excess = total_bytes(document) - total_bytes(first)
    if excess > 0:
        add_notices(document, [notice("larger_rank", rank=rank, bytes=excess)])
    own = next(iter(script.get("moments", ())), None)
    source = own["source"] if own else Trace(document["trace"]).peak_event["source"]
    _lead_with(document, total_bytes(document), source)


def _add_guests(document: schema.RunDocument, crowd: _Crowd) -> None:
    nbytes, count = crowd.foreign_bytes, sum(count for count, _ in crowd.guests)
    _, use = max(crowd.guests, key=lambda guest: guest[0] * guest[1].peak_bytes)
    document["environment"] = {**document["environment"], "other_ranks_bytes": nbytes}
    gpu, source = crowd.gpu, use.source or "A line that was not recorded"
    if use.is_load:
        cause = notice("other_ranks_load", source=source, gpu=gpu, bytes=nbytes, count=count)
    else:
        cause = notice("other_ranks_placement", source=source, gpu=gpu, bytes=nbytes, count=count)
    add_notices(document, [cause])
    _lead_with(document, total_bytes(document) + nbytes, use.source)


def _lead_with(document: schema.RunDocument, nbytes: int, source: str | None) -> None:
    moments = [e for e in document["script"].get("moments", ()) if e["kind"] != "other_ranks"]
    step = moments[0]["step"] if moments else 0
    own = schema.Moment(kind="other_ranks", step=step, peak_bytes=nbytes, shape=None, source=source)
    # Rank 0 has failed with the whole GPU to itself, so that stays the first thing to mend.
    is_own_failure = document["out_of_memory"] and not document["environment"].get("rank")
    moments.insert(1 if is_own_failure else 0, own)
    document["script"]["moments"] = moments

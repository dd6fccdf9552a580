"""How a target is spread over its ranks: the mesh of `--shard`, and what goes with it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from inspector.jobs.job import Job
from inspector.results.errors import InspectorError, listed, suggestion

# Each with its class in torch.distributed.pipelining, and the stages that it gives a rank.
SCHEDULES = {
    "gpipe": ("ScheduleGPipe", 1),
    "1f1b": ("Schedule1F1B", 1),
    "interleaved": ("ScheduleInterleaved1F1B", 2),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", 2),
    "zero-bubble-v": ("ScheduleZBVZeroBubble", 2),
}
DEFAULT_SCHEDULE = "1f1b"
AUTO = "auto"  # the `shard` for which `fit` searches
MAX_ACCUMULATE = 1024

_OPTIONS = {
    "ddp": ("bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"),
    "fsdp": (
        "no_sync",
        "offload",
        "param_dtype",
        "reduce_dtype",
        "replicas",
        "reshard_after_forward",
    ),
    "tp": ("loss_parallel", "sequence_parallel"),
    "pp": (),
    "cp": (),
    "ep": (),
}
_FOR_ANY = ("checkpoint",)
_EXAMPLE = "as in --shard fsdp=4,tp=2,pp=8"


class Layout(NamedTuple):
    """The sizes of the mesh, outermost first: neighbouring ranks differ in `tp`."""

    pp: int = 1
    ddp: int = 1
    fsdp: int = 1
    ep: int = 1
    cp: int = 1
    tp: int = 1

    @property
    def ranks(self) -> int:
        return math.prod(self)

    @property
    def batches(self) -> int:
        """How many ranks of a stage take a batch of their own."""
        return self.ddp * self.fsdp * self.ep

    def stage_of(self, rank: int) -> int:
        return rank // (self.ranks // self.pp)

    def rank_of(self, stage: int) -> int:
        """The stage's first rank. Its others are alike."""
        return stage * (self.ranks // self.pp)

    def __str__(self) -> str:
        sizes = self._asdict()
        return ",".join(f"{key}={sizes[key]}" for key in _OPTIONS if sizes[key] > 1) or "ddp=1"


def sizes_in(shard: str) -> dict[str, int | None]:
    """The keys that the text names. A key without a size takes the ranks that are left."""
    if shard == AUTO:
        raise InspectorError(
            f"Only `inspector fit` takes --shard auto. Here, name a layout, {_EXAMPLE}."
        )
    sizes: dict[str, int | None] = {}
    for part in filter(None, re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", shard.lower()))):
        key, equals, size = part.partition("=")
        if key not in _OPTIONS:
            hint = " For data parallelism, choose ddp or fsdp." if key == "dp" else ""
            raise InspectorError(
                f"Unknown --shard {key!r}.{hint or suggestion(key, _OPTIONS)} Use "
                f"{listed(_OPTIONS, 'or')}, or several, {_EXAMPLE}. For any other way, use "
                "`inspector watch` on a script."
            )
        if key in sizes:
            raise InspectorError(f"--shard names {key} twice. Give each key once, {_EXAMPLE}.")
        if equals and not re.fullmatch(r"0*[1-9][0-9]{0,8}", size):
            raise InspectorError(
                f"Cannot read {part!r} in --shard. Give a whole number from 1, {_EXAMPLE}."
            )
        sizes[key] = int(size) if equals else None
    if not sizes or sum(size is None for size in sizes.values()) > 1:
        raise InspectorError(f"--shard {shard!r} lacks sizes. Give each key one, {_EXAMPLE}.")
    return sizes


def parse_layout(shard: str, ranks: int) -> Layout:
    sizes = sizes_in(shard)
    given = math.prod(size or 1 for size in sizes.values())
    layout = Layout(**{key: size or ranks // given for key, size in sizes.items()})
    if layout.ranks != ranks:
        product = " × ".join(str(size) for size in sizes.values() if size)
        remedy = f"Give --ranks {given}, or other sizes."
        if given < ranks and not ranks % given and "fsdp" not in sizes:
            remedy = f"Add fsdp={ranks // given}, or give --ranks {given}."
        takes = f"{product} = {given:,}" if " " in product else f"{given:,}"
        raise InspectorError(
            f"--shard {shard} takes {takes} ranks, and there are {ranks:,}. {remedy}"
        )
    return layout


def layout_of(job: Job) -> Layout | None:
    """None unless the job is played and has a `shard`."""
    return parse_layout(job.shard, job.ranks) if job.shard and job.ranks else None


def has_stages(job: Job) -> bool:
    return bool((layout := layout_of(job)) and layout.pp > 1)


def stages_on(place: int, pp: int, schedule: str) -> list[int]:
    """The stages of the rank at this place in the pipeline."""
    if SCHEDULES[schedule][1] == 1:
        return [place]
    return [place, 2 * pp - 1 - place if schedule == "zero-bubble-v" else pp + place]


def in_flight(place: int, pp: int, schedule: str, micro_batches: int) -> int:
    """At most how many micro-batches that rank has begun and not finished."""
    if schedule == "gpipe":
        return micro_batches
    return min(pp - place if SCHEDULES[schedule][1] == 1 else 2 * pp, micro_batches)


def schedule_of(job: Job, layout: Layout) -> str:
    """Torch's 1F1B refuses fewer micro-batches than stages."""
    return job.schedule or (DEFAULT_SCHEDULE if job.accumulate >= layout.pp else "gpipe")


def check_pipeline(job: Job) -> None:
    """Refuse what torch's schedules would."""
    if not ((layout := layout_of(job)) and layout.pp > 1):
        if layout and job.schedule:
            raise InspectorError(f"--shard {job.shard} has no pipeline. Leave --schedule out.")
        return
    if job.generate:
        raise InspectorError("A pipeline's schedules are for training. Leave --generate out.")
    schedule, count, pp = schedule_of(job, layout), job.accumulate, layout.pp
    if schedule == "1f1b" and count < pp:
        raise InspectorError(
            f"1F1B needs a micro-batch for each of its {pp} stages, and --accumulate is {count}. "
            f"Give --accumulate {pp} or more, or --schedule gpipe."
        )
    if schedule in ("interleaved", "zero-bubble") and count % max(count // pp, 1):
        raise InspectorError(
            f"--schedule {schedule} cannot make equal rounds of {count} micro-batches. Give "
            f"--accumulate a multiple of {pp}."
        )


def check_options(shard: str, options: Iterable[str]) -> None:
    keys = _OPTIONS if shard == AUTO else sizes_in(shard)
    known = [*(name for key in keys for name in _OPTIONS[key]), *_FOR_ANY]
    if unknown := [name for name in options if name not in known]:
        raise InspectorError(
            f"--shard {shard} takes no --shard-set {unknown[0]}. Use {listed(known, 'or')}."
        )


def options_of(key: str, options: Iterable[str]) -> list[str]:
    return [name for name in options if name in _OPTIONS[key]]


def find_schedule(typed: str) -> str:
    """Our name for a schedule, which may be given as torch or torchtitan names it."""

    def plain(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.lower()).removeprefix("schedule")

    for name, (class_name, _) in SCHEDULES.items():
        if plain(typed) in (plain(name), plain(class_name)):
            return name
    raise InspectorError(
        f"Unknown --schedule {typed!r}.{suggestion(typed, SCHEDULES)} Use "
        f"{listed(SCHEDULES, 'or')}."
    )

"""The format of the file that `fit` writes, and its tables."""

from typing import Any, Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from inspector.results.schema import (
    Bytes,
    Environment,
    Int64,
    ListOrEmpty,
    Moment,
    OrNone,
    PipelineRow,
    StepTime,
    Unreached,
    WithNotices,
)

FIT_FORMAT = "inspector-fit"
FIT_VERSION = 1

LossKind = Literal["own", "cross_entropy", "sum"]


class LineChange(TypedDict):
    """Lines of a user's file, without their ends, and those to put in their place."""

    path: str
    line: int  # of the first old one, or of the one before which the new ones go; from 1
    old: list[str]
    new: list[str]


class RemedyRow(TypedDict):
    remedy: str
    needed_bytes: Bytes
    recommended: OrNone[Int64]
    largest: Int64 | None
    extra_time_percent: float | None
    changes_results: bool
    host_bytes: Bytes
    settings: dict[str, Any]
    code: str
    training_arguments: str | None
    trainer_needed_bytes: OrNone[Bytes]
    # Of a command.
    command: OrNone[list[str]]  # the launch line, if nothing else has to change
    launch_line: OrNone[list[str]]  # also if something else has to, and if it stays as it is
    changes: ListOrEmpty[LineChange]
    caveats: ListOrEmpty[str]
    # Of both: the time of as many examples as one step of the user's job has.
    step_seconds: OrNone[float]


class ShortRemedyRow(TypedDict):
    remedy: str
    needed_bytes: Bytes | None


class LayoutRow(TypedDict):
    """A layout that `--shard auto` has run. The need is that of its worst rank."""

    shard: str
    batch: Int64 | None  # of one micro-batch. Missing if the target has none
    accumulate: Int64
    needed_bytes: Bytes | None
    step_seconds: float | None
    fits: bool | None
    schedule: str | None
    remedy: str | None
    communication_seconds: float | None  # that no computation hides, with the bubble
    bubble_seconds: float | None
    shard_set: dict[str, Any]
    flags: list[str]  # in place of `--shard auto`, they run it alone


class LeftOut(TypedDict):
    what: str  # a key of a layout, a schedule, or a whole layout
    reason: str


class LayoutSearchRecord(TypedDict):
    global_batch: NonNegativeInt
    considered: NonNegativeInt  # candidates, each with any amount of checkpointing
    run: NonNegativeInt
    others: list[LayoutRow]  # the trials that are not among the `layouts`, smallest need first
    left_out: list[LeftOut]
    lasting_bytes: NonNegativeInt | None  # the first's weights, gradients and optimizer state
    code: str | None  # for the first


class GpuRow(TypedDict):
    """The verdict and the need are of the job as it is. The times and costs are with the remedy."""

    gpu: str
    fits: bool | None
    needed_bytes: Bytes | None
    step_seconds: float | None
    cost: float | None  # of 1,000 steps, on all of the job's GPUs
    job_seconds: float | None
    job_cost: float | None
    price: float | None  # of one GPU, for an hour
    gpu_count: Int64 | None
    capacity_bytes: Bytes
    remedy: str | None
    remedy_needed_bytes: Bytes | None
    changes_results: bool | None
    code: str | None
    error_percent: float | None
    slow_precision: str | None
    borrowed_from: list[str]
    measured_on: str | None  # the GPU whose trial gave the verdict
    ran_out: bool | None  # it fits only by going on after a request for memory has failed
    doubt: str | None  # why `fit` cannot tell
    error: str | None  # why the job fails there, if not for lack of memory


class JobRecord(TypedDict):
    """The job that was measured. What it does not have, or did not get to show, is missing."""

    dtype: str | None  # that it was loaded in, or else of most of the weights' bytes
    autocast: str | None
    batch: NonNegativeInt | None
    seq: NonNegativeInt | None
    accumulate: NonNegativeInt
    optimizer: str | None
    loss: LossKind | None
    classes: NonNegativeInt | None  # of a cross-entropy
    lora: NonNegativeInt | None
    quantize: str | None
    generate: NonNegativeInt | None
    shard: OrNone[str]
    schedule: OrNone[str]


class FitDocument(WithNotices):
    format: Literal["inspector-fit"]
    version: Literal[1]
    model: str
    environment: Environment
    job: OrNone[JobRecord]
    fits: bool | None  # None if what could not be measured could decide it
    needed_bytes: NonNegativeInt | None
    capacity_bytes: NonNegativeInt
    allocated_bytes: NonNegativeInt | None
    reserved_bytes: NonNegativeInt | None
    outside_bytes: NonNegativeInt
    at_peak: dict[Any, NonNegativeInt] | None
    varied: str | None
    size: NonNegativeInt | None
    margin_percent: OrNone[float]
    recommended: OrNone[NonNegativeInt]
    largest: NonNegativeInt | None
    remedies: list[RemedyRow]
    not_enough: list[ShortRemedyRow]
    # Of a command.
    command: OrNone[list[str]]
    not_reached: ListOrEmpty[Unreached]
    moments: ListOrEmpty[Moment]  # highest first
    moment: OrNone[Moment]  # of the need
    ran_out: OrNone[Moment]  # the first at which the GPU is full
    at_least_bytes: OrNone[NonNegativeInt]  # where `needed_bytes` is not known
    stages: ListOrEmpty[PipelineRow]
    step_seconds: OrNone[float]
    step_time: OrNone[StepTime]  # on an emulated GPU
    planned_steps: OrNone[NonNegativeInt]  # of a command's whole job, if that can be told
    job_seconds: OrNone[float]
    # How much longer the same examples take at the `recommended` batch.
    recommended_time_percent: OrNone[float]
    gpus: ListOrEmpty[GpuRow]  # if several were asked about, or one has a price
    # With `--shard auto`. The figures above are then those of the first, or of the nearest miss.
    layouts: ListOrEmpty[LayoutRow]
    layout_search: OrNone[LayoutSearchRecord]

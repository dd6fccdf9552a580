"""The format of the file that `fit` writes, and its tables."""

from typing import Any, Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from inspector.results.schema import Bytes, Environment, Int64, OrNone, WithNotices

FIT_FORMAT = "inspector-fit"
FIT_VERSION = 1

LossKind = Literal["own", "cross_entropy", "sum"]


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


class ShortRemedyRow(TypedDict):
    remedy: str
    needed_bytes: Bytes | None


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

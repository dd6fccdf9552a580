"""The format of the file that `fit` writes, and its tables."""

from typing import Any, Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from inspector.results.schema import Bytes, Environment, Int64, WithNotices

FIT_FORMAT = "inspector-fit"
FIT_VERSION = 1


class RemedyRow(TypedDict):
    remedy: str
    needed_bytes: Bytes
    largest: Int64 | None
    extra_time_percent: float | None
    changes_results: bool
    host_bytes: Bytes
    settings: dict[str, Any]
    code: str
    training_arguments: str | None


class ShortRemedyRow(TypedDict):
    remedy: str
    needed_bytes: Bytes | None


class FitDocument(WithNotices):
    format: Literal["inspector-fit"]
    version: Literal[1]
    model: str
    environment: Environment
    fits: bool
    needed_bytes: NonNegativeInt | None
    capacity_bytes: NonNegativeInt
    allocated_bytes: NonNegativeInt | None
    reserved_bytes: NonNegativeInt | None
    outside_bytes: NonNegativeInt
    at_peak: dict[Any, NonNegativeInt] | None
    varied: str | None
    size: NonNegativeInt | None
    largest: NonNegativeInt | None
    remedies: list[RemedyRow]
    not_enough: list[ShortRemedyRow]

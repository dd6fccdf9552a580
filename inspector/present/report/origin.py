"""Where a report's figures came from."""

from __future__ import annotations

from typing import NamedTuple

from inspector.present.report.contents import Contents
from inspector.results.provenance import device_text, is_emulated, is_from_snapshot, rank_text
from inspector.results.schema import Environment


class OriginLabel(NamedTuple):
    kind: str
    words: str


def origins_of(contents: Contents) -> list[OriginLabel]:
    """A label for each place that the results come from. Usually there is one."""
    results = {"fit": contents.fit, "profile": contents.profile, "run": contents.run}
    places: dict[OriginLabel, list[str]] = {}
    for name, document in {**results, "audit": contents.audit}.items():
        if environment := document and document["environment"]:
            places.setdefault(_origin(environment), []).append(name)
    if len(places) == 1:
        return list(places)
    return [
        origin._replace(words=f"The {' and the '.join(names)}: {origin.words}")
        for origin, names in places.items()
    ]


def _origin(environment: Environment) -> OriginLabel:
    device = device_text(environment) + rank_text(environment)
    if is_from_snapshot(environment):
        return OriginLabel("Snapshot", f"Read from torch's record of {device}.")
    if is_emulated(environment):
        return OriginLabel("Emulated GPU", f"No GPU ran this. The figures are for {device}.")
    kind = "CPU" if environment.get("device") == "cpu" else "Real GPU"
    return OriginLabel(kind, f"Measured on {device}.")

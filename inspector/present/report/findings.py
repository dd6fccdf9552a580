"""An audit's findings, with those of repeated blocks under one heading."""

from __future__ import annotations

import collections
from typing import NamedTuple

from inspector.present.report.names import numbered
from inspector.present.screen.audit import fold_findings
from inspector.results.names import pattern
from inspector.results.schema import FindingRow


class FindingCase(NamedTuple):
    """The blocks in which a finding is about tensors of one shape."""

    nbytes: int
    modules: str
    fact: str


class ShownFinding(NamedTuple):
    nbytes: int
    place: str
    source: str
    cases: list[FindingCase]
    fix: str


def shown_findings(findings: list[FindingRow]) -> list[ShownFinding]:
    groups = collections.defaultdict(list)
    for row in findings:
        where = pattern(row["module"]), row["source"]
        groups[row["kind"], row["op"], where, _parts(row)[1]].append(row)
    return sorted(map(_shown, groups.values()), key=lambda each: -each.nbytes)


def _parts(row: FindingRow) -> tuple[str, str]:
    """What is kept, which names the tensor, and the fix."""
    fact, _, fix = row["advice"].partition(": ")
    return fact, fix[:1].upper() + fix[1:] if fix.partition(" ")[0].isalpha() else fix


def _shown(group: list[FindingRow]) -> ShownFinding:
    by_fact = collections.defaultdict(list)
    for row in group:
        by_fact[_parts(row)[0]].append(row)
    cases = [
        FindingCase(sum(row["bytes"] for row in rows), numbered(r["module"] for r in rows), fact)
        for fact, rows in by_fact.items()
    ]
    return ShownFinding(
        sum(case.nbytes for case in cases),
        fold_findings(group)[0].place,
        group[0]["source"],
        sorted(cases, key=lambda case: -case.nbytes),
        _parts(group[0])[1],
    )

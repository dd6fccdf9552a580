"""An audit's findings, as a table and as plain data."""

from __future__ import annotations

from typing import Any

import pandas as pd

from inspector.results.errors import InspectorError
from inspector.results.frames import frame_of, rows_of
from inspector.results.schema import AUDIT_FORMAT, AUDIT_VERSION, AuditDocument, FindingRow

_ATTRS = [
    name for name in AuditDocument.__annotations__ if name not in ("format", "version", "findings")
]


class _Findings(pd.DataFrame):
    """A table that prints whole, where pandas would cut the advice off after 50 characters."""

    @property
    def _constructor(self) -> type[_Findings]:
        return _Findings

    def __repr__(self) -> str:
        with _in_full():
            return repr(pd.DataFrame(self))

    def _repr_html_(self) -> str | None:
        table: Any = pd.DataFrame(self)
        with _in_full():
            return table._repr_html_()


def _in_full() -> pd.option_context:
    return pd.option_context(
        *("display.max_colwidth", None, "display.max_columns", None),
        *("display.html.use_mathjax", False),  # a name between dollar signs is no formula
    )


def findings_of(document: AuditDocument) -> pd.DataFrame:
    findings = _Findings(frame_of(document["findings"], FindingRow))
    findings.attrs = {name: document.get(name) for name in _ATTRS}
    return findings


def document_of(findings: pd.DataFrame) -> AuditDocument:
    if not {*_ATTRS, *FindingRow.__annotations__} <= {*findings.attrs, *findings.columns}:
        raise InspectorError(
            "This table is not an audit's. Give what inspector.audit returns, with all its columns."
        )
    document: Any = {"format": AUDIT_FORMAT, "version": AUDIT_VERSION}
    return (
        document | {name: findings.attrs[name] for name in _ATTRS} | {"findings": rows_of(findings)}
    )

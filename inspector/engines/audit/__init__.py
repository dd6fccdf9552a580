"""Finding memory that a step keeps for nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from inspector.emulation import emulated_at
from inspector.engines.audit.findings import FindingSearch
from inspector.engines.audit.listener import AuditListener
from inspector.engines.inspect.measurement import by_place, measured
from inspector.results.audit import findings_of
from inspector.results.errors import AUDIT_NEEDS_VALUES, InspectorError
from inspector.results.notices import add_notices
from inspector.results.progress import Progress
from inspector.results.schema import AuditDocument
from inspector.runtime import interrupts
from inspector.runtime.devices import is_on_meta, place
from inspector.runtime.environment import describe_environment
from inspector.runtime.meters import choose_meter
from inspector.runtime.source_text import texts_at
from inspector.runtime.workloads.step import Step, make_step


def audit(
    model: torch.nn.Module,
    args: tuple[Any, ...] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
) -> pd.DataFrame:
    """Find what one training step of `model(*args, **kwargs)` keeps for nothing.

    The arguments are those of `inspect`, and the model is left as it was.

    Returns:
        A row per finding, largest first: `kind, bytes, op, module, source, advice`. `bytes` is
        what the fix would free. The table's `attrs` have the step's `held_bytes`, the calls that
        stayed `unchecked`, and `notices`.

    Raises:
        InspectorError: The step cannot be audited. The message says why, and what to do.
    """
    findings = findings_of(audit_step(make_step(model, args, kwargs, loss)))
    if unchecked := findings.attrs["unchecked"]:
        warnings.warn(
            f"There may be more findings. Not checked: {unchecked[0]} See the table's "
            "attrs['unchecked'].",
            stacklevel=2,
        )
    return findings


@interrupts.deferred()
def audit_step(step: Step, progress: Progress = lambda *_: None) -> AuditDocument:
    if is_on_meta(step.model) or (placed := place(step, None))[1]:
        raise InspectorError(
            "The model's weights are on 'meta', by choice or because they do not fit, and an audit "
            "compares real values. Audit it with fewer layers: their findings repeat."
        )
    if emulated_at(placed[0]):
        raise InspectorError(AUDIT_NEEDS_VALUES)
    meter, notices = choose_meter("auto", placed[0])
    listener, progress = AuditListener(meter.device), interrupts.checking(progress)
    with measured(step, meter, False, False, progress, listener) as measurement:
        search = FindingSearch(measurement, listener)
        rows = search.run(progress)
    graph = measurement.recording.graph
    document = AuditDocument(
        format="inspector-audit",
        version=1,
        model=graph.module_types[""],
        environment=describe_environment(meter.device, on_meta=False),
        held_bytes=sum(allocation.nbytes for allocation in measurement.ledger.held.values()),
        unchecked=[*measurement.unmeasured(), *by_place(graph, search.unchecked)],
        notices=[],
        notice_codes=[],
        findings=rows,
        functions=sorted(search.functions),
        lines=texts_at(row["source"] for row in rows),
    )
    add_notices(document, [*notices, *measurement.notices()])
    return document

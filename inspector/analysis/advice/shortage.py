"""What filled the memory of a run that ran out, when nothing is wrong with it but its size."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from inspector.analysis.advice.evidence import Diagnosis, Evidence
from inspector.remedies.kinds import all_kinds
from inspector.remedies.kinds.checkpointing import Checkpointing
from inspector.remedies.kinds.fsdp import Fsdp
from inspector.remedies.remedy import Tried
from inspector.results.errors import listed
from inspector.results.sizes import format_size

_WEIGHTS, _OF_UPDATE = ("parameter", "buffer"), ("gradient", "optimizer_state")
_ACTIVATIONS = ("activation", "activation_gradient")
_DECISIVE = ("inactive_checkpointing", "unused_graph", "collected_results", "idle_copy", "leak")
_NEARLY_ALL = 0.9  # of the GPU
_MUCH = 0.25


def diagnose(evidence: Evidence, found: list[Diagnosis]) -> Iterator[Diagnosis]:
    if not evidence.has_run_out:
        return
    failure = evidence.failure or {}
    weights, update, saved = (
        _by_line(evidence, each) for each in (_WEIGHTS, _OF_UPDATE, _ACTIVATIONS)
    )
    asked = failure.get("requested_bytes") or 0
    # The step may have ended before its gradients and the optimizer's state were there.
    state = weights.total() + max(update.total(), evidence.settings.get("least_update_bytes", 0))
    room = evidence.document["environment"].get("gpu_total_bytes") or evidence.level + asked
    is_explained = any(2 * e.weight >= saved.total() or e.cause in _DECISIVE for e in found)
    is_named = any(each.source == failure.get("source") or each.cause == "logits" for each in found)
    if asked > evidence.level and not is_named:
        advice = (
            f"This line asks for one tensor of {format_size(asked)}, more than all that was in "
            "use. Check its shape for an unintended broadcast, or compute it in slices."
        )
        yield Diagnosis("large_tensor", failure["source"], advice, asked)
    elif weights and state >= _NEARLY_ALL * room:
        shrinking = [kind.phrase for kind in all_kinds() if Tried.SHRINKING_WEIGHTS in kind.tried]
        remedies = listed([*shrinking, Fsdp.phrase], "or")
        advice = (
            f"Weights, gradients and optimizer state need at least {format_size(state)}, so a "
            f"smaller batch will not do. Shrink them with {remedies}. "
            "`inspector fit` measures each."
        )
        yield Diagnosis("model_state", (weights + update).most_common(1)[0][0], advice, state)
    elif saved.total() > _MUCH * (evidence.level - weights.total()) and not is_explained:
        makers = filter(None, map(evidence.graph.maker.get, evidence.alive()))
        advice = "Activations fill what the weights leave. Use smaller inputs or a smaller batch"
        if any(maker.has_gradient for maker in makers) or not evidence.trace.links:
            advice += ", with accumulation"
            if not evidence.settings.get("has_checkpoints"):
                advice += f", or gradient {Checkpointing.phrase}"
        advice += ". `inspector fit` measures each."
        yield evidence.diagnosis_without_saving(
            "activations", saved.most_common(1)[0][0], advice, saved.total()
        )


def _by_line(evidence: Evidence, categories: tuple[str, ...]) -> collections.Counter[str | None]:
    graph, sizes = evidence.graph, collections.Counter[str | None]()
    for number in evidence.alive():
        if graph.storages[number]["category"] in categories:
            maker = graph.maker.get(number)
            sizes[maker.source if maker else None] += graph.size(number)
    return sizes

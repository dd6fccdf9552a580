"""Weights and gradients that take more than the job needs them to."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from inspector.analysis.advice.evidence import Diagnosis, Edit, Evidence
from inspector.analysis.holders import HolderGroup
from inspector.analysis.holders.moment import PLACING
from inspector.results.errors import listed
from inspector.results.names import line_text
from inspector.results.sizes import format_size
from inspector.results.trace import lineage

_MIN_SHARE = 0.1  # of all that is in use
_WHOLE, _MUCH = 0.9, 0.25
_BUILDING = ("__init__", "from_config", "from_pretrained")
_OF_A_UNIT = ("communication", "gradient")


def diagnose(evidence: Evidence) -> list[Diagnosis]:
    found = [*_single_unit(evidence), *_second_model(evidence)]
    for group in evidence.holders:
        if group.row["bytes"] >= _MIN_SHARE * evidence.level:
            if group.reason.kind == "old_gradient":
                found += _old_gradients(evidence, group)
            elif cause := _cause_of(evidence, group):
                name, advice = cause
                source, size = group.row["source"], group.row["bytes"]
                found.append(evidence.diagnosis_without_saving(name, source, advice, size))
    return found


def _cause_of(evidence: Evidence, group: HolderGroup) -> tuple[str, str] | None:
    moment, row, first = evidence.facts, group.row, group.storages[0]
    kind = moment.model_type(moment.model_of(first)) or "the model"
    if row["category"] == "gradient" and moment.is_unsynced(group.storages):
        if "stage" in evidence.document["environment"]:  # its schedule does that, and not the user
            return None
        return "unsynced_gradients", (
            "Gradients are accumulated without synchronization, so each rank keeps them whole. "
            "Synchronize in every backward: leave out `no_sync` or `set_requires_gradient_sync`."
        )
    is_saving_shards = evidence.worst_moment == "saving" and evidence.settings.get("is_sharded")
    if is_saving_shards and not evidence.has_deepspeed and moment.is_cloned_weight(first):
        return "gathered_state_dict", (
            "Saving gathers the whole model on each rank's GPU. Set the state dict's type to "
            "`SHARDED_STATE_DICT`, or pass `FullStateDictConfig(offload_to_cpu=True, "
            "rank0_only=True)` to `FSDP.state_dict_type`."
        )
    if group.reason.kind == "unoptimized_gradient":
        return "unused_gradients", (
            f"Backward computes gradients for weights of {kind} that no optimizer has. If they are "
            "not meant to train, call `requires_grad_(False)` on them."
        )
    if row["category"] != "parameter" or moment.is_late_weight(first):
        return None
    frozen = [n for n in group.storages if moment.facts_of(n)["training"] == "frozen"]
    if (before := moment.narrower_dtype(first)) and 2 * moment.trace.size_of(frozen) > row["bytes"]:
        caller = f"`{row['function']}`" if row["function"] else "The call"
        line = line_text(row["user_source"] or row["source"])
        return "upcast_weights", (
            f"{caller} at {line} casts frozen {before} weights up to {row['dtype']}. Leave that "
            "call out, and cast only the weights that train."
        )
    if moment.model_of(first) in moment.idle_models and not evidence.is_cpu:
        return "idle_weights", (
            f"No forward of a training step uses these weights of {kind}. Keep them on the CPU, "
            "and move them to the GPU only while they are used."
        )
    return None


def _second_model(evidence: Evidence) -> Iterator[Diagnosis]:
    """Memory has run out as a model was built or loaded, beside one that has been training."""
    failure, moment = evidence.failure or {}, evidence.facts
    weights = [each for each in evidence.holders if each.row["category"] == "parameter"]
    earlier = [each for each in weights if not moment.is_late_weight(each.storages[0])]
    is_building = str(failure.get("function")).endswith(_BUILDING) or (
        failure.get("phase") in ("setup", "optimizer")
        and failure.get("op") in PLACING
        and len(earlier) < len(weights)
    )
    size = sum(each.row["bytes"] for each in earlier)
    if not is_building or moment.first_backward > moment.time or size < _MUCH * evidence.level:
        return
    names = [f"`{v.name}`" for each in earlier for v in each.reason.variables[:1] if v.is_users]
    holders = f", held by {listed(list(dict.fromkeys(names))[:3], 'and')}" if names else ""
    advice = (
        f"A second model is being made on the GPU while training's weights still take "
        f"{format_size(size)}{holders}. Reuse those, release them first, or make it on the CPU."
    )
    yield Diagnosis("second_model", failure["source"], advice, size)


def _old_gradients(evidence: Evidence, group: HolderGroup) -> list[Diagnosis]:
    """Gradients that wait through a forward for their `zero_grad`, or that it only zeroes."""
    graph, trace, edit = evidence.graph, evidence.trace, Edit(evidence.graph)
    gradients = [n for n, each in enumerate(graph.storages) if each["category"] == "gradient"]
    begun: dict[int, dict[str, int]] = collections.defaultdict(dict)  # by step, then by phase
    for call in graph.calls:
        begun[trace.step_at(call.start)].setdefault(call.phase, call.start)
    for phases in begun.values():
        start, stop = phases.get("forward", 0), phases.get("backward", 0)
        for number in gradients if 0 < start < stop else ():
            if graph.born[number] < start < graph.freed[number]:
                edit.add(start, min(stop, graph.freed[number]), -graph.size(number))
    is_cut_short = evidence.has_run_out and "backward" not in begun[trace.step_at(evidence.moment)]
    is_accumulating = evidence.document.get("script", {}).get("backwards_per_step", 1) > 1
    is_training = not evidence.facts.inputs or any(
        call.has_gradient and trace.step_at(call.start) == trace.step_at(evidence.moment)
        for call in graph.calls
    )
    gain = group.row["bytes"] if is_cut_short else evidence.peak_reduction(edit)
    if gain < _MIN_SHARE * evidence.level or evidence.settings.get("is_sharded"):
        return []
    if is_accumulating and is_training:  # its next forward has gradients anyway
        return []
    advice = (
        "The last step's gradients are still there during this forward. Call "
        "`optimizer.zero_grad(set_to_none=True)` right after `optimizer.step()`."
    )
    return [evidence.diagnosis_without_saving("kept_gradients", None, advice, group.row["bytes"])]


def _single_unit(evidence: Evidence) -> Iterator[Diagnosis]:
    wrapper, types = evidence.settings.get("single_fsdp_unit"), evidence.module_types()
    failure = evidence.failure or {}
    weights = int(evidence.trace.by_category["parameter"][evidence.moment])
    # It has failed before there was a unit, on one piece with all the weights.
    is_flattening = failure.get("in_fsdp") and failure.get("phase") == "setup"
    if is_flattening and (failure["requested_bytes"] or 0) > _WHOLE * weights:
        wrapper = "FSDP"
    parents = {outer for name in types for outer in lineage(name)[:-1]}
    blocks = collections.Counter(
        kind
        for name, kind in types.items()
        if name in parents and name.rpartition(".")[2].isdigit() and kind != "Sequential"
    )
    if not (wrapper and blocks) or int(evidence.document["environment"].get("ranks") or 1) < 2:
        return
    block, count = blocks.most_common(1)[0]
    whole = [each.row for each in evidence.holders if each.row["category"] in _OF_A_UNIT]
    size = sum(row["bytes"] for row in whole)
    is_fsdps = is_flattening or failure.get("op") == "all_gather"
    asked = (failure["requested_bytes"] or 0) if is_fsdps else 0
    if count < 2 or size + asked < _MIN_SHARE * evidence.level:
        return
    remedy = f"Call `fully_shard` on each {block} before the model."
    if wrapper == "FSDP":
        remedy = f"Give it an `auto_wrap_policy`, such as `ModuleWrapPolicy({{{block}}})`."
    advice = (
        "The model is one FSDP unit, so all of its weights are gathered at once, and all of its "
        f"gradients wait to be sharded. {remedy}"
    )
    found = evidence.diagnosis_without_saving("single_fsdp_unit", None, advice, size)
    yield found._replace(weight=size + asked, advice=found.advice if size else advice)

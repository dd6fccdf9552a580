"""Why a storage is still alive."""

from __future__ import annotations

import collections
import re
from typing import Literal, NamedTuple

from inspector.analysis.dataflow import MATMULS
from inspector.analysis.holders.moment import MODEL_STATE, ExplainedMoment
from inspector.results.errors import listed
from inspector.results.names import line_text, op_text, pattern
from inspector.results.places import module_text, source_text
from inspector.results.schema import OpPlace, VariableRecord

Kind = Literal[
    "model", "gradient", "old_gradient", "unoptimized_gradient", "optimizer", "exchange", "cache",
    "saved", "variable", "scratch", "optimizer_scratch", "workspace", "flowing", "running",
    "in_use", "unknown",
]  # fmt: skip
_MAX_NAMES = 2
_MAX_WORKSPACE_BYTES = 33 * 2**20
_MANY_PASSES = 3
_FIXED_TEXTS: dict[Kind, str] = {
    "gradient": "kept in `.grad` until `zero_grad`",
    "old_gradient": "kept in `.grad` since the step before",
    "unoptimized_gradient": "kept in `.grad`, though no optimizer has their weights",
    "workspace": "kept by cuBLAS for good",
    "flowing": "on the way through backward",
    "unknown": "the holder is not known",
}


class Reason(NamedTuple):
    kind: Kind
    call: OpPlace | None = None  # that saved it, works in it, or will read it
    variables: tuple[VariableRecord, ...] = ()  # the user's own, if any of those hold it

    @property
    def is_unread(self) -> bool:
        """Whether only variables hold it that are never read again."""
        return bool(self.variables) and all(each.state != "live" for each in self.variables)


def reason_for(moment: ExplainedMoment, number: int) -> Reason:
    graph, facts = moment.graph, moment.facts_of(number)
    category, maker = graph.storages[number]["category"], graph.maker.get(number)
    variables = _telling(facts["variables"])
    if category in MODEL_STATE:
        return Reason(_kind_of_state(moment, number), None, variables)
    if category == "communication":
        return Reason("exchange")
    if category == "cache":
        return Reason("cache", None, variables)
    if saver := facts["saved_by"] or (None if variables else _saver(moment, number)):
        return Reason("saved", saver, variables)
    if variables:
        return Reason("saved" if variables[0].in_graph else "variable", None, variables)
    if not maker:
        return Reason("unknown")
    call = OpPlace(maker.op, maker.module, maker.source)
    if _is_workspace(moment, number):
        return Reason("workspace")
    if category == "temporary":
        return Reason("optimizer_scratch" if maker.phase == "optimizer" else "scratch", call)
    if category == "activation_gradient":
        return Reason("flowing")
    if maker.op and maker.stop >= moment.time and not _has_ended(moment, call):
        return Reason("running", call)
    failure = moment.document.get("out_of_memory") or {}
    if number in failure.get("operands", ()):
        return Reason("in_use", OpPlace(failure["op"], failure.get("module"), failure["source"]))
    if reader := next((c for c in graph.readers.get(number, ()) if c.stop >= moment.time), None):
        return Reason("in_use", OpPlace(reader.op, reader.module, reader.source))
    return Reason("unknown")


def _is_workspace(moment: ExplainedMoment, number: int) -> bool:
    """Whether a matmul that has ended left it behind, and no tensor shows it."""
    storage, maker = moment.graph.storages[number], moment.graph.maker[number]
    is_matmul = maker.op.lower().removesuffix("backward0") in MATMULS
    is_temporary, is_small = (
        storage["category"] == "temporary",
        storage["bytes"] <= _MAX_WORKSPACE_BYTES,
    )
    # The matmul may be inside another call, whose own scratch space would be freed.
    is_inside = is_temporary and is_small and moment.graph.freed[number] == moment.trace.end
    is_left = is_inside or (is_matmul and (is_temporary or is_small))
    is_hidden = storage["shape"] is None and storage["device"] != "cpu" and bool(moment.trace.links)
    return is_left and is_hidden and maker.stop < moment.time


def _has_ended(moment: ExplainedMoment, call: OpPlace) -> bool:
    """Whether the latest call that allocated is not the one which then ran out of memory."""
    failure = moment.document.get("out_of_memory")
    return bool(failure) and (failure.get("op", call.op), failure["source"]) != call[::2]


def _telling(variables: list[VariableRecord]) -> tuple[VariableRecord, ...]:
    """The user's variables before a library's. Those that are still read decide its state."""
    live = [each for each in variables if each.state == "live"]
    own = [each for each in live or variables if each.is_users]
    shown = own or [each for each in live if not each.in_graph][:1]
    return tuple(sorted(shown, key=lambda each: each.in_graph))


def _kind_of_state(moment: ExplainedMoment, number: int) -> Kind:
    category, trace = moment.graph.storages[number]["category"], moment.trace
    if category != "gradient":
        return "optimizer" if category == "optimizer_state" else "model"
    if moment.facts_of(number)["training"] == "unoptimized":
        return "unoptimized_gradient"
    born = moment.graph.born[number]
    is_old = born and trace.step_at(born) < trace.step_at(moment.time)
    is_early = trace.event_rows[moment.time]["phase"] == "forward"
    return "old_gradient" if is_old and is_early else "gradient"


def _saver(moment: ExplainedMoment, number: int) -> OpPlace | None:
    """The call that saved it, going by the trace alone: backward frees it, or it is a region's."""
    graph = moment.graph
    if graph.storages[number]["category"] not in ("activation", "input"):
        return None
    readers = [call for call in graph.readers.get(number, ()) if call.stop < moment.time]
    if region := next((call for call in readers if call.op == "checkpoint"), None):
        return OpPlace(region.op, region.module, region.source)
    if graph.freed[number] == moment.trace.end:
        return None
    end, maker = moment.trace.event_rows[graph.freed[number]], graph.maker.get(number)
    if end["phase"] != "backward":
        return None
    users = (call for call in (maker, *graph.readers.get(number, ())) if call)
    time = graph.freed[number]
    user = next((c for c in users if any(n.start <= time <= n.stop for n in c.backward)), None)
    return OpPlace(user.op if user else end["op"] or "", end["module"], end["source"])


def held_by_text(moment: ExplainedMoment, numbers: list[int], reason: Reason) -> str:
    kind, call, variables = reason
    if kind == "gradient" and moment.is_unsynced(numbers):
        return "kept whole between micro-batches, as their synchronization is off"
    if kind == "model" and moment.is_late_weight(numbers[0]):
        own = tuple(each for each in variables if each.is_users)
        return _variables_text(own) if own else "held by their model"
    if kind == "gradient" and moment.is_whole_model(numbers):
        return "waiting for the end of their unit's backward"
    if kind in _FIXED_TEXTS:
        return _FIXED_TEXTS[kind]
    if kind == "optimizer":
        return f"kept by {moment.optimizer_name}"
    if kind == "optimizer_scratch":
        is_optimizers = call and call.source in moment.update_lines
        return f"scratch space of {moment.optimizer_name if is_optimizers else 'the update'}"
    if kind == "exchange":
        is_stage = "stage" in moment.document["environment"]  # its messages are among these
        is_fsdps = moment.settings.get("is_sharded") and not is_stage
        return "kept by FSDP or ZeRO" if is_fsdps else "kept for other ranks"
    if kind == "model":
        is_plain = variables and not re.search(
            r"\._|\.\.\.\w", variables[0].name
        )  # not deep inside a trainer
        held = _variables_text(variables[:1]) if is_plain else "held by the model"
        is_idle = moment.model_of(numbers[0]) in moment.idle_models
        return f"{held}; no forward of a step uses them" if is_idle else held
    if kind in ("variable", "cache"):
        return _variables_text(variables) if variables else "kept for the next token"
    words = _call_text(moment, call, numbers) if call else ""
    if kind != "saved":
        what = {"scratch": "scratch space of", "running": "being computed by"}
        return f"{what.get(kind, 'an operand of')} {words or 'a kernel'}"
    again = "recomputed" if moment.graph.storages[numbers[0]]["recomputed"] else "saved"
    text = f"{again} for backward" + (f" by {words}" if words else "")
    if moment.graph.storages[numbers[0]]["category"] == "activation_gradient":
        text += ", as with `create_graph=True`"
    if (passes := _passes(moment, numbers)) > _MANY_PASSES:
        text += f", in each of {passes:,} passes through this line"
    kept = tuple(each for each in variables if each.in_graph)
    is_telling = kept and (reason.is_unread or _is_of_many_passes(moment, numbers))
    return f"{text}; {_variables_text(kept)}" if is_telling else text


def _is_of_many_passes(moment: ExplainedMoment, numbers: list[int]) -> bool:
    """What keeps the running forward's graph is no news. What keeps earlier ones is."""
    first = min(moment.graph.born[number] for number in numbers)
    is_older = moment.trace.step_at(first) < moment.trace.step_at(moment.time)
    return is_older or _passes(moment, numbers) > _MANY_PASSES


def _passes(moment: ExplainedMoment, numbers: list[int]) -> int:
    """How often one module's call has made them, if calls are told apart."""
    makers = {maker for number in numbers if (maker := moment.graph.maker.get(number))}
    counts = collections.Counter(maker.module for maker in makers if maker.module is not None)
    return max(counts.values(), default=1)


def _call_text(moment: ExplainedMoment, call: OpPlace, numbers: list[int]) -> str:
    """A call, with its module, and with its line unless that has made the tensors too."""
    module = call.module and module_text(call.module, moment.types)
    if module and len(numbers) > 1:
        calls = (reason_for(moment, number).call for number in numbers)
        module = _shared_name(moment, {each.module or "" for each in calls if each})
    op = "compiled code" if call.op.lower().startswith("compiled") else op_text(call.op)
    text = op + (f" in {module}" if module and call.op else module or "")
    is_elsewhere = call.source and call.source != moment.made_by(numbers[0])[1]
    return f"{text} at {source_text(call.source)}".strip() if is_elsewhere else text


def _shared_name(moment: ExplainedMoment, modules: set[str]) -> str | None:
    """Their path with `*` for a block's number, or else their class, if they have one in common."""
    patterns, types = set(map(pattern, modules)), set(map(moment.types.get, modules))
    path = patterns.pop() if len(patterns) == 1 else None
    kind = types.pop() if len(types) == 1 else None
    return path if path and not path.endswith("*") else kind or path


def _variables_text(variables: tuple[VariableRecord, ...]) -> str:
    first = variables[0]
    by_name: dict[str, VariableRecord] = {}
    for each in (each for each in variables if each.in_graph == first.in_graph):
        by_name.setdefault(each.name, each)  # a caller's, before a parameter of the same name
    outer = (
        e for name, e in by_name.items() if "._" not in name or name.split("._")[0] not in by_name
    )
    alike = list(outer)[:_MAX_NAMES]
    names = listed((f"`{pattern(each.name)}` ({line_text(each.place)})" for each in alike), "and")
    text = f"in the graph of {names}" if first.in_graph else f"held by {names}"
    if first.state == "live":
        return text
    is_stale = any(each.state == "stale" for each in alike)
    return f"{text} since the last iteration" if is_stale else f"{text}, which is not read again"
